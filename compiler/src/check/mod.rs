//! The self-check: reads an artifact back, and runs it beside the model as it was imported.
//!
//! It sees a mistake of a pass, the quantizer or the writer. An importer's mistake shows only against a `check` file.

mod comparison;
mod npz;
mod plan;
#[cfg(test)]
mod properties;
mod samples;
mod seeded;
mod snr;
#[cfg(test)]
mod tests;
mod tolerance;

use std::{fs::File, path::Path};

use bytes::Bytes;
use memmap2::Mmap;

pub(crate) use {
    samples::Samples,
    snr::{Meter, Power},
};

use self::comparison::{Comparison, Stop};
use crate::{
    Device, Input, Progress, Request, Result,
    error::{ensure, error},
    import,
    ir::{DType, Dim, Graph, Module, Signature, Tensor, Type},
    report::{DeviceReport, Verification},
};

/// Sets the report's verification, its note and, for a lossy build, the accuracy of the outputs.
pub(crate) fn verify(
    source: &Module,
    artifact: &Path,
    device: &Device,
    request: &Request,
    report: &mut DeviceReport,
    progress: &dyn Progress,
) -> Result<()> {
    let must_measure = request.check.is_some() || device.budget.min_snr_db.is_some() && device.quantization.is_some();
    let outcome = if request.skip_self_check && !must_measure {
        Err(Stop::Skipped("it was turned off".into()))
    } else {
        compare(source, &read_back(artifact, source, request)?, device, request, report, progress)
    };
    match outcome {
        Ok(()) => Ok(()),
        Err(Stop::Refused(error)) => Err(error),
        Err(Stop::Skipped(reason)) => {
            (report.verification, report.verification_note) = (Verification::Skipped, Some(reason));
            Ok(())
        }
    }
}

fn compare(
    source: &Module,
    artifact: &Module,
    device: &Device,
    request: &Request,
    report: &mut DeviceReport,
    progress: &dyn Progress,
) -> Result<(), Stop> {
    let feeds = plan::feeds(source, device, request)?;
    if let Some(reason) = plan::obstacle(source).or_else(|| plan::obstacle(artifact)) {
        return Err(Stop::Skipped(reason));
    }
    let pairs = source.signatures.iter().map(|signature| Ok((signature, counterpart(signature, artifact, device)?)));
    let mut comparison = Comparison::new(source, artifact, pairs.collect::<Result<_>>()?, device);
    let rounds = feeds.iter().map(plan::Feed::len).max().unwrap_or(0);
    for round in 0..rounds {
        progress.update(&format!("checking {}", device.name), round, rounds);
        // Signatures take turns, so that each meets what the others wrote to the variables.
        for (signature, feed) in feeds.iter().enumerate().filter(|(_, feed)| round < feed.len()) {
            comparison.run(signature, feed, round)?;
        }
    }
    Ok(comparison.conclude(report)?)
}

fn read_back(path: &Path, source: &Module, request: &Request) -> Result<Module> {
    let mut again = Request { custom_ops: request.custom_ops.clone(), ..Request::default() };
    for Signature { name, inputs, graph, .. } in &source.signatures {
        again.signatures.push(name.clone());
        for (name, &input) in inputs.iter().zip(graph.inputs()).filter(|&(_, &input)| !graph.shape(input).is_fixed()) {
            let size = |dim: &Dim| dim.fixed().map_or(-1, |size| size as i64);
            let shape = Some(graph.shape(input).iter().map(size).collect());
            again.inputs.push(Input { name: name.clone(), shape, value: None });
        }
    }
    // SAFETY: the file is in this build's own staging folder, and is complete.
    let bytes = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    let bytes = bytes.map_err(|cause| error!(PublishFailed, "can't read {}: {cause}", path.display()))?;
    let module = import::tflite::import(Bytes::from_owner(bytes), &import::Options::new(&again)?);
    module.map_err(|cause| error!(CheckFailed, "the artifact doesn't read back: {cause}"))
}

/// The artifact's signature of the same name, which must have the source's interface.
fn counterpart<'a>(source: &Signature, artifact: &'a Module, device: &Device) -> Result<&'a Signature> {
    let name = &source.name;
    let found = artifact.signatures.iter().find(|signature| signature.name == *name);
    let found = found.ok_or_else(|| error!(CheckFailed, "the artifact has no signature {name:?}"))?;
    let (wanted, got) = ([&source.inputs, &source.outputs], [&found.inputs, &found.outputs]);
    ensure!(wanted == got, CheckFailed, "the artifact's inputs and outputs are {got:?}, not {wanted:?}");

    fn edges(graph: &Graph) -> impl Iterator<Item = &Type> {
        graph.inputs().iter().chain(graph.outputs()).map(|&value| graph.ty(value))
    }
    let is_real = |ty: &Type| ty.quant().is_some() || ty.dtype().is_float();
    let names = source.inputs.iter().chain(&source.outputs);
    for (name, wanted, got) in itertools::izip!(names, edges(&source.graph), edges(&found.graph)) {
        let is_kept = wanted.dtype() == got.dtype()
            || device.narrow_io && (wanted.dtype(), got.dtype()) == (DType::I64, DType::I32)
            || is_real(wanted) && is_real(got) && (device.quantization.is_some() || wanted.dtype() != DType::F32);
        ensure!(is_kept, CheckFailed, "{name:?} is {got} in the artifact, and {wanted} in the source");
    }
    Ok(found)
}

/// Made-up inputs, which can measure a model but never calibrate one.
pub(crate) fn seeded_inputs(signature: &Signature, round: usize) -> Vec<Tensor> {
    seeded::inputs(signature, round, seeded::Style::Signed)
}
