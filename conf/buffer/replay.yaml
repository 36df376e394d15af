_target_: fulmen.ReplayBuffer
