"""How the driver rank of a tensor-parallel worker gives the others their orders."""
