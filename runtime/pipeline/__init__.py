"""The path from a camera's frames to observations: frame checks, inference scheduling, zone counts and flow.

The drivers and the scheduler run in the site's thread, and only pass work between the other threads:

1. A driver requests a frame from its `CameraPipeline`, whose `FrameReader` reads and checks it in the background.
2. The driver enqueues a `FrameJob`, which `InferenceScheduler` passes to the `InferenceWorker` thread.
3. The job converts its outcome to an `Observation`, in the `CameraThread` if the camera tracks people.
"""
