"""Any Gymnasium env, as people write them."""
