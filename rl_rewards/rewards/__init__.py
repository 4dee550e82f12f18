"""Every reward that the package ships."""
