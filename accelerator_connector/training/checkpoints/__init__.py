"""One checkpoint format for every strategy: JSON metadata and safetensors shards."""
