"""The decision thresholds of duplicate detection."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeduplicationThresholds:
    """The thresholds of each stage, in the order in which a pair of videos passes through them.

    The motion score is the mean cosine similarity of two aligned motion signatures. The pixel
    score is the correlation of the temporal differences of their decoded, high-pass filtered
    frames. Both are at most 1. `benchmarks/duplicates.py` measures the effect of a change.

    Attributes:
        min_candidate_appearance: The window similarity above which a pair is a candidate.
        min_candidate_motion: The motion descriptor similarity above which a pair is a candidate.
        static_change_gray_levels: The largest change between motion samples that counts as static.
            Compression alone changes a static frame by less.
        min_speed_ratio: The ratio of durations above which a speed change is considered.
        max_speed_ratio: The largest speed change that is considered.
        speed_change_penalty: Subtracted from the motion score to rank an alignment whose rate is
            not 1.
            Trimming is more common, and a speed change would misclassify it as a full copy.
        min_refinement_motion_score: The motion score below which an offset is not refined.
        min_motion_score: The motion score that every duplicate must reach.
        max_local_motion_error: The bound on the weighted cosine distance in any second of motion.
        min_relative_similarity: The appearance similarity below which a frame is a mismatch, as a
            fraction of the pair's `reference_similarity_quantile`.
        reference_similarity_quantile: The quantile of a pair's frame similarities that is its
            reference. The absolute similarity depends on the edit and on the library.
        frames_per_extra_mismatch: One mismatch is tolerated, plus one per this many frames.
        max_frame_rate_deviation: The relative difference up to which frame rates are equal. 24 and
            25 fps differ by more, and timestamps rounded to a millisecond by less.
        conclusive_pixel_score: The pixel score at which no further registration is attempted.
        moving_pixel_gray_levels: The temporal standard deviation above which a pixel is moving.
        differing_pixel_gray_levels: The residual above which a pixel of the mean frames differs.
        min_moving_fraction: The fraction of the pixels that must be moving.
        max_differing_fraction: The fraction of the pixels that may differ, such as under a logo.
        max_differing_to_moving_ratio: The largest ratio of differing pixels to moving pixels.
        min_pixel_score: The pixel score that a duplicate must reach by default.
        min_combined_score: The sum of both scores that a duplicate must reach by default. With
            `min_pixel_score`, it excludes repetitions of an exercise in front of a fixed camera.
        min_transformed_pixel_score: Replaces `min_pixel_score` and `min_combined_score` for a
            cropped, retimed or resampled copy, whose motion score cannot be high.
        min_recompressed_pixel_score: The pixel score that a heavily compressed copy must reach.
            Compression blurs fine changes, but preserves the timing and shrinks the file.
        min_recompressed_motion_score: The motion score that such a copy must reach.
        min_recompressed_size_ratio: The ratio of file sizes that such a copy must exceed.
        max_recompressed_duration_gap_seconds: The bound on such a copy's difference in duration.
        max_recompressed_offset_seconds: The bound on such a copy's time offset.
        min_unverified_motion_score: The motion score that is required if a video has no file, so
            that its pixels cannot be verified.
        min_uncropped_overlap: The fraction of one video's content area that the other must cover
            to count as not cropped.
        max_uncovered_seconds: The duration of the longer video that a full duplicate may omit.
        noise_quantile: The quantile of a pair's residuals, per local contrast, that is its noise.
        noise_multiple: The tolerated residual as a multiple of that noise.
        min_tolerances_gray_levels: Added to the tolerance of each YCbCr plane. Encoders leave
            trails of stale chroma behind a moving subject.
        max_tolerance_gray_levels: The bound on the tolerance of a static pixel, however noisy.
        contrast_tolerance_fraction: The least tolerance at an edge, as a fraction of its contrast.
        motion_tolerance_fraction: The extra tolerance, as a fraction of a pixel's change in time.
        max_motion_tolerance_gray_levels: The bound on that extra tolerance.
        min_chroma_ratio: The ratio of chroma above which one video has color that the other lacks.
        max_cropped_fraction: The fraction of the frame that may be cropped at each edge.
        min_margin_content_gray_levels: The difference from a border's color that is content.
        max_margin_content_fraction: The fraction of the frame that may be such content.
        max_extra_seconds: How much a copy may extend beyond the first file, besides one frame.
        min_watermark_deviation: The median deviation above which a pixel is part of an overlay.
        max_watermark_area_fraction: The fraction of the frame that watermarks may cover.
        max_watermark_depth_fractions: How far a watermark may extend from the top or bottom edge,
            over a camera's picture and over a plain background.
        min_watermark_center_distance: The horizontal distance from the center of an opaque
            watermark, as a fraction of the width. Centered text is a subtitle or a title.
        max_translucent_opacity: The opacity below which a watermark may be anywhere.
        min_added_outline_fraction: The fraction of an overlay's outline that one video must have.
        min_margin: The `Preference.margin` below which two files tie. A margin is about the
            logarithm of the ratio of the files' power in the middle frequencies.
        min_certain_margin: The margin below which the better file is uncertain.
        large_margin: The margin that outweighs color, cropping, a watermark and the frame rate.
        min_contrast_change: The relative change in contrast above which it is compensated.
        min_resolution_ratio: The ratio of side lengths above which a resolution is higher.
        min_downscaling_log_ratio: The excess power of the larger video, just below the smaller
            video's Nyquist frequency, above which it is not upscaled.
        resolution_weight: The weight of that excess in the margin.
        min_noise_gray_levels: The least amplitude of added noise.
        min_noise_uniformity: The least ratio of the lower quartile of its power to the mean.
        max_noise_excess_error: The relative difference of its power from the residual's.
        max_certain_structure_excess: The noisy video's excess power in the low frequencies,
            relative to the residual's, above which it may be an original with grain.
        max_structure_excess: The excess above which it is taken for such an original.
        min_sharpening_log_gain: The least gain of a sharpening filter in the middle frequencies.
        min_sharpening_gain_growth: The least ratio of its gain in the high band to that gain.
        min_sharpening_coherence: The least ratio of that gain to the loss in the same band. A pair
            that reaches neither ratio differs by quantization.
        sharpening_rules: Each has the bound on the top band's loss relative to the middle band's,
            the bound on that loss, the sign of the sharper video's margin, and its certainty.
        min_uncropped_content_fraction: The margin content above which a video ranks as uncropped.
        min_frame_count_ratio: The ratio of distinct frame counts above which a copy ranks higher.
            Compression alone changes the count by about 10%.
        min_distinct_frame_change: The change below which a frame is a repeat, as a fraction of the
            largest change among its neighbors.
    """

    # Candidate selection.
    min_candidate_appearance: float = 0.25
    min_candidate_motion: float = 0.6

    # Temporal alignment.
    static_change_gray_levels: float = 0.15
    min_speed_ratio: float = 1.005
    max_speed_ratio: float = 2.1
    speed_change_penalty: float = 0.02
    min_refinement_motion_score: float = 0.25

    # Motion and appearance checks.
    min_motion_score: float = 0.55
    max_local_motion_error: float = 0.7
    min_relative_similarity: float = 0.3
    reference_similarity_quantile: float = 0.95
    frames_per_extra_mismatch: int = 100

    # Pixel verification.
    max_frame_rate_deviation: float = 0.035
    conclusive_pixel_score: float = 0.95
    moving_pixel_gray_levels: float = 3
    differing_pixel_gray_levels: float = 20
    min_moving_fraction: float = 0.02
    max_differing_fraction: float = 0.06
    max_differing_to_moving_ratio: float = 0.4

    # Acceptance.
    min_pixel_score: float = 0.88
    min_combined_score: float = 1.86
    min_transformed_pixel_score: float = 0.95
    min_recompressed_pixel_score: float = 0.72
    min_recompressed_motion_score: float = 0.8
    min_recompressed_size_ratio: float = 1.5
    max_recompressed_duration_gap_seconds: float = 0.06
    max_recompressed_offset_seconds: float = 0.07
    min_unverified_motion_score: float = 0.98

    # Coverage of an accepted pair.
    min_uncropped_overlap: float = 0.9
    max_uncovered_seconds: float = 0.5

    # Picture verification.
    noise_quantile: float = 0.75
    noise_multiple: float = 5
    min_tolerances_gray_levels: tuple[float, float, float] = (10, 18, 18)
    max_tolerance_gray_levels: float = 60
    contrast_tolerance_fraction: float = 0.08
    motion_tolerance_fraction: float = 0.4
    max_motion_tolerance_gray_levels: float = 20
    min_chroma_ratio: float = 2
    max_cropped_fraction: float = 0.01
    min_margin_content_gray_levels: float = 16
    max_margin_content_fraction: float = 0.0001
    max_extra_seconds: float = 0.08

    # Watermarks.
    min_watermark_deviation: float = 0.5
    max_watermark_area_fraction: float = 0.25
    max_watermark_depth_fractions: tuple[float, float] = (0.33, 0.2)
    min_watermark_center_distance: float = 0.1
    max_translucent_opacity: float = 0.6
    min_added_outline_fraction: float = 0.7

    # Quality ranking.
    min_margin: float = 0.002
    min_certain_margin: float = 0.015
    large_margin: float = 0.25
    min_contrast_change: float = 0.005
    min_resolution_ratio: float = 1.1
    min_downscaling_log_ratio: float = 0.4
    resolution_weight: float = 0.2
    min_noise_gray_levels: float = 1.5
    min_noise_uniformity: float = 0.35
    max_noise_excess_error: float = 0.3
    max_certain_structure_excess: float = 0.5
    max_structure_excess: float = 1.5
    min_sharpening_log_gain: float = 0.05
    min_sharpening_gain_growth: float = 1.1
    min_sharpening_coherence: float = 0.9
    sharpening_rules: tuple[tuple[float, float, int, bool], ...] = (
        (1.9, 1.5, -1, True),
        (2.2, 0.9, -1, True),
        (2.65, 0.9, -1, False),
        (3.5, 0.9, 1, False),
    )
    min_uncropped_content_fraction: float = 0.02
    min_frame_count_ratio: float = 1.15
    min_distinct_frame_change: float = 0.25


THRESHOLDS = DeduplicationThresholds()
