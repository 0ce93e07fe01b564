"""Times zerobit beside its peers, on equal data and threads, and checks that the answers agree."""
