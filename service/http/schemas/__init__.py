"""The bodies of requests and answers, and the parsing of JSON."""
