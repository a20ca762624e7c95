"""The live page, reports and notebook views."""
