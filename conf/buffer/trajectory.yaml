_target_: fulmen.TrajectoryBuffer
