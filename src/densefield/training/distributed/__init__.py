"""Several processes, or ranks, that train one model: how they start, meet, agree and end."""
