"""A module or folder for each family of formats. Each makes a `Source` of a file or store."""
