_target_: fulmen.PrioritizedBuffer
