//! Fits a rate to timed ops: least squares of the relative error, with no negative coefficient.

use itertools::Itertools;

use crate::device::{cost::TERMS, profile::Rate, work::Work};

/// Times below this are mostly the noise of the call around them, so their error counts as if they were this long.
const NOISE_NANOS: f64 = 2000.0;

const TILE_ROWS: [u32; 6] = [1, 4, 5, 6, 7, 8];
const TILE_COLUMNS: [u32; 6] = [1, 4, 8, 16, 32, 64];

pub(super) type Sample<'a> = (&'a Work, f64);

pub(super) fn fit(samples: &[Sample]) -> Rate {
    let is_tiled = samples.iter().any(|(work, _)| work.weights > 0.0);
    let tiles = TILE_ROWS.into_iter().cartesian_product(TILE_COLUMNS).take(if is_tiled { usize::MAX } else { 1 });
    let fits = tiles.map(|(rows, columns)| {
        let tile = |size: u32| Some(size).filter(|&size| size > 1);
        let rate = fit_tiled(samples, Rate { tile_rows: tile(rows), tile_columns: tile(columns), ..Rate::default() });
        (samples.iter().map(|sample| miss(&rate, sample).abs()).sum::<f64>(), rate)
    });
    fits.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, rate)| rate).unwrap_or_default()
}

fn miss(rate: &Rate, &(work, nanos): &Sample) -> f64 {
    (rate.nanos(work) - nanos) / nanos.max(NOISE_NANOS)
}

/// Samples that the last fit missed by far weigh less in the next, so that a few odd ones don't bend it.
fn fit_tiled(samples: &[Sample], mut rate: Rate) -> Rate {
    for pass in 0..4 {
        let rows = samples.iter().map(|sample @ &(work, nanos)| {
            let trust = if pass == 0 { 1.0 } else { (0.1 / miss(&rate, sample).abs()).min(1.0).sqrt() };
            let weight = trust / nanos.max(NOISE_NANOS);
            (rate.terms(work).map(|term| term * weight), nanos * weight)
        });
        let solution = non_negative_least_squares(&rows.collect_vec());
        rate.coefficients().into_iter().zip(solution).for_each(|(coefficient, value)| *coefficient = rounded(value));
    }
    rate
}

/// By coordinate descent on the normal equations.
fn non_negative_least_squares(rows: &[([f64; TERMS], f64)]) -> [f64; TERMS] {
    let gram: [[f64; TERMS]; TERMS] =
        std::array::from_fn(|i| std::array::from_fn(|j| rows.iter().map(|(row, _)| row[i] * row[j]).sum()));
    let target: [f64; TERMS] = std::array::from_fn(|i| rows.iter().map(|(row, wanted)| row[i] * wanted).sum());
    let mut solution = [0.0; TERMS];
    for i in (0..TERMS).filter(|&i| gram[i][i] > 0.0).cycle().take(TERMS * 1000) {
        let explained: f64 = gram[i].iter().zip(&solution).map(|(weight, value)| weight * value).sum();
        solution[i] = (solution[i] + (target[i] - explained) / gram[i][i]).max(0.0);
    }
    solution
}

/// To four digits, for the people who read the profile.
pub(super) fn rounded(value: f64) -> f64 {
    if value < 1e-7 { 0.0 } else { format!("{value:.3e}").parse().unwrap_or(value) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_and_its_tiles_are_recovered_despite_an_outlier() {
        let truth = Rate {
            tile_rows: Some(5),
            tile_columns: Some(16),
            overhead: 300.0,
            per_operation: 0.025,
            per_output: 0.4,
            ..Rate::default()
        };
        let mut rng = fastrand::Rng::with_seed(1);
        let work = |_| {
            let [rows, columns, depth] = [60, 200, 500].map(|most| rng.u32(2..most) as f64);
            Work { rows, columns, depth, outputs: rows * columns, weights: columns * depth, ..Work::default() }
        };
        let works = (0..40).map(work).collect_vec();
        let mut samples = works.iter().map(|work| (work, truth.nanos(work))).collect_vec();
        samples[0].1 *= 5.0;
        let fitted = fit(&samples);
        assert_eq!((fitted.tile_rows, fitted.tile_columns), (Some(5), Some(16)));
        assert!(samples[1..].iter().all(|sample| miss(&fitted, sample).abs() < 0.03), "{fitted:?}");
    }
}
