_target_: fulmen.callbacks.wandb_logger.WandbRun
