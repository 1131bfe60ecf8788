"""`compare`: train with and without CRFs, and say whether they helped."""
