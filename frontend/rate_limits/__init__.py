"""Each tenant's limits on requests, tokens and open requests, held across frontends."""
