"""What crosses the network: HTTP schemas, the MessagePack codec and HTTP sessions."""
