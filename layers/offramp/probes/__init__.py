"""What a function runs for `offramp deployment check`: one probe for each resource that its role may use."""
