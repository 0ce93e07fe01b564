"""The catalog: a model, its database and its search index behind one facade."""
