"""How close levelling a frame from its depth comes to the poses of a data set, and how fast."""

import argparse
import time
from pathlib import Path

import numpy as np

from vibus.geometry.levelling import find_up
from vibus.scenes.rgbd import frame
from vibus.scenes.views import read_views

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of frames with z up")
    angles, seconds = [], []
    for view in read_views(parser.parse_args().data):
        depth, camera, photo = view.depth(), view.depth_picture.camera, view.photo()
        cosine = find_up(depth, camera.intrinsics) @ camera.pose[2, :3]
        angles.append(np.degrees(np.arccos(min(cosine, 1))))
        start = time.process_time()
        frame(depth, camera.intrinsics, photo, depth_scale=1)
        seconds.append(time.process_time() - start)
    median, ninetieth, worst = np.percentile(angles, [50, 90, 100])
    print(
        f"Of {len(angles)}: median {median:.1f}°, 90% within {ninetieth:.1f}°, worst {worst:.1f}°"
    )
    print(f"vibus.frame with no pose: {1000 * np.median(seconds):.0f} ms of processor time")
