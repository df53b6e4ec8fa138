"""What joins the ranks of a tensor-parallel worker: their messages, their sockets and their collectives."""
