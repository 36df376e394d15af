_target_: fulmen.RayCollector
