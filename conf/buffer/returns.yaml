_target_: fulmen.ReturnsBuffer
