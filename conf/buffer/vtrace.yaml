_target_: fulmen.VTraceBuffer
