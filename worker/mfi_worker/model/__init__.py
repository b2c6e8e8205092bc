"""The types that all other packages share: batches, the pipeline's config, results and errors."""
