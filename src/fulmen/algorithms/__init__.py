"""One LightningModule per algorithm. Nothing here steps an env."""
