//! Fits a profile to this machine.

use std::{collections::BTreeMap, path::Path};

use itertools::Itertools;

use super::{
    fit::{Sample, fit, rounded},
    litert::LiteRt,
    probes,
    timing::{median, median_nanos, model_of},
};
use crate::{
    Result,
    device::{
        Basis, Profile,
        profile::{Cache, Processor, Rate},
        work::{Work, running},
    },
    error::ensure,
    ir::{Graph, Module},
};

/// The length of the chain of tiny ops that tells an op's overhead from the call's.
const CHAIN: usize = 200;
/// Weights that fit in no cache, down to some that fit in any.
const STREAMED_MEBIBYTES: [usize; 8] = [96, 64, 48, 32, 24, 16, 8, 2];
const FEWEST_SAMPLES: usize = 4;

/// Times generated probes, and fits a profile to them. `progress` gets the steps done and their total.
pub fn calibrate(library: &Path, threads: usize, progress: &dyn Fn(u64, u64)) -> Result<Profile> {
    let runtime = LiteRt::open(library, threads)?;
    let fixed = [probes::chain(1), probes::chain(CHAIN)].into_iter().chain(STREAMED_MEBIBYTES.map(probes::streaming));
    let (mut works, mut models) = (Vec::new(), Vec::new());
    for graph in fixed.chain(probes::ops()) {
        let (module, bytes) = graph.and_then(model_of)?;
        works.push(only_op(&module));
        models.push(bytes);
    }

    let mut times = median_nanos(&runtime, &models, progress);
    let ops = times.split_off(2 + STREAMED_MEBIBYTES.len());
    let times = times.into_iter().collect::<Result<Vec<_>>>()?;
    let overhead = ((times[1] - times[0]) / (CHAIN - 1) as f64).max(0.0);
    let call = (times[0] - overhead).max(0.0);
    let samples = works[times.len()..]
        .iter()
        .zip(ops)
        .filter_map(|(work, nanos)| Some((work.as_ref()?, (nanos.ok()? - call).max(overhead))));
    let samples = samples.collect_vec();
    ensure!(2 * samples.len() > models.len(), InvalidSpec, "{} ran only {} probes", library.display(), samples.len());

    let rates = rates(&samples, overhead);
    Ok(Profile {
        description: format!("LiteRT on this {} machine's CPU; threads: {threads}", std::env::consts::ARCH),
        basis: Basis::Calibrated,
        sources: vec![format!("Fitted by `kiln calibrate` to the times of {} synthetic ops", samples.len())],
        processors: vec![Processor { name: "cpu".into(), cache: cache(&times[2..]), rates, ..Processor::default() }],
        call_overhead: rounded(call),
        ..Profile::default()
    })
}

fn only_op(module: &Module) -> Option<Work> {
    let graph: &Graph = &module.signatures.first()?.graph;
    let node = running(graph).exactly_one().ok()?;
    Some(Work::of(graph, &graph[node]))
}

/// A rate for each kernel that was seen often enough. An op's float rate also stands in for types that have none.
fn rates(samples: &[Sample], overhead: f64) -> Vec<Rate> {
    let mut classes: BTreeMap<_, Vec<Sample>> = BTreeMap::new();
    for &sample @ (work, _) in samples {
        classes.entry((work.op, work.dtype == "float32", work.dtype)).or_default().push(sample);
    }
    let mut rates = Vec::new();
    for ((op, is_float, dtype), samples) in classes {
        let kernels = samples.iter().copied().into_group_map_by(|(work, _)| work.kernel);
        let kernels = kernels.into_iter().filter(|(_, samples)| samples.len() >= FEWEST_SAMPLES);
        let mut kernels = kernels.sorted_by_key(|&(kernel, _)| (kernel.is_none(), kernel)).collect_vec();
        if kernels.last().is_none_or(|(kernel, _)| kernel.is_some()) {
            kernels.push((None, samples));
        }
        let types = match dtype {
            _ if is_float => vec![],
            "int8" => vec!["int8".into(), "uint8".into()],
            _ => vec![dtype.into()],
        };
        rates.extend(kernels.into_iter().map(|(kernel, samples)| Rate {
            ops: vec![op.into()],
            types: types.clone(),
            kernel: kernel.map(Into::into),
            ..fit(&samples)
        }));
    }
    rates.iter_mut().for_each(|rate| rate.overhead = rate.overhead.max(rounded(overhead)));
    // Within a model a reshape copies nothing, which a probe of one op can't show.
    rates.push(Rate { ops: vec!["RESHAPE".into()], overhead: rounded(overhead), ..Rate::default() });
    // What is left has only plain kernels, so it is as slow as the slower simple ops.
    let simple = samples.iter().filter(|(work, _)| work.depth == 1.0 && work.outputs > 1e4);
    let per_element = simple.map(|(work, nanos)| nanos / work.outputs).collect_vec();
    let typical = median(per_element.clone());
    let per_operation = rounded(median(per_element.into_iter().filter(|&nanos| nanos > typical).collect()));
    rates.push(Rate { overhead: rounded(overhead), per_operation, ..Rate::default() });
    rates
}

/// The cache that best explains how the time for a byte of weights grows with their number.
fn cache(times: &[f64]) -> Option<Cache> {
    let sizes = STREAMED_MEBIBYTES.map(|mebibytes| (mebibytes << 20) as f64);
    let per_byte = times.iter().zip(sizes).map(|(nanos, bytes)| nanos / bytes).collect_vec();
    let extra = per_byte.iter().map(|nanos| nanos - per_byte[sizes.len() - 1]).collect_vec();
    let fits = (1..64u64).map(|mebibytes| {
        let missed = sizes.map(|total| (1.0 - (mebibytes << 20) as f64 / total).max(0.0));
        let dot = |other: &[f64]| missed.iter().zip(other).map(|(a, b)| a * b).sum::<f64>();
        let per_missed_byte = rounded(dot(&extra) / dot(&missed));
        let error: f64 =
            missed.iter().zip(&extra).map(|(share, extra)| (share * per_missed_byte - extra).powi(2)).sum();
        (error, Cache { bytes: mebibytes << 20, per_missed_byte })
    });
    fits.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, cache)| cache)
}
