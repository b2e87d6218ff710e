"""The other servers. These modules run in the peers' own environments, where dcn is not installed."""
