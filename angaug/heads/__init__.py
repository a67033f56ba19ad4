COVARIANCES = ("residuals", "centres", "isotropic", "shrink")
