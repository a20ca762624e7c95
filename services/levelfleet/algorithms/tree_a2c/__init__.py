"""An actor and a critic of boosted regression trees."""
