_target_: fulmen.GAEBuffer
