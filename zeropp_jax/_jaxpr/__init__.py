"""General tools for reading and rewriting jaxprs. They know nothing of weights or plans."""
