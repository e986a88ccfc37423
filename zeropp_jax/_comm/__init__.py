"""All-gather and reduce-scatter in two hops, with codecs. It runs per device, in `shard_map`."""
