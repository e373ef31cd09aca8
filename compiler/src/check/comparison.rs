//! Runs the source and the artifact on the same inputs, and judges the results.

use itertools::{Itertools, izip};

use super::{
    Meter,
    plan::Feed,
    seeded::{self, STYLES, Style},
    tolerance::{Reals, Tolerance},
};
use crate::{
    Device, Error, Reason, Result,
    error::{ensure, error},
    interpret::{Program, State, dequantize, evaluate, quantize},
    ir::{Module, Op, Shape, Signature, Tensor, Type},
    report::{DeviceReport, Verification},
};

/// Runs of the source with disturbed rounding, which are spent only on a result that seems wrong.
const DISTURBED_RUNS: u64 = 6;

/// Below this ratio the report warns, whatever the budget.
const POOR_DB: f64 = 10.0;

/// Why the check ended early.
pub(super) enum Stop {
    Refused(Error),
    /// It can't run, for this reason.
    Skipped(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// One signature of one module.
struct Runner<'a> {
    signature: &'a Signature,
    program: Program<'a>,
}

impl<'a> Runner<'a> {
    fn new(signature: &'a Signature) -> Self {
        Self { signature, program: Program::new(&signature.graph) }
    }

    /// Runs from `state` on inputs in the types of `source`, and gives the outputs and the state after.
    fn run(&self, source: &Signature, inputs: &[Tensor], mut state: State) -> Result<(Vec<Reals>, State)> {
        let graph = &self.signature.graph;
        let edges = izip!(inputs, source.graph.inputs(), graph.inputs());
        let inputs: Vec<_> =
            edges.map(|(x, &from, &to)| convert(x, source.graph.ty(from), graph.ty(to))).try_collect()?;
        let outputs = self.program.run(&inputs, &mut state)?;
        Ok((
            outputs.iter().zip(graph.outputs()).map(|(x, &value)| Reals::of(x, &graph.ty(value).element)).collect(),
            state,
        ))
    }
}

fn convert(x: &Tensor, from: &Type, to: &Type) -> Result<Tensor> {
    if from.element == to.element {
        return Ok(x.clone());
    }
    let reals = dequantize(x, &from.element);
    if to.quant().is_some() {
        return Ok(quantize(&reals, &to.element));
    }
    let [from, to] = [reals.dtype(), to.dtype()].map(|dtype| Type::new(dtype, Shape::of(x.dims())));
    Ok(evaluate(&Op::Cast(to.dtype()), &[&reals], &[&from], &[&to])?.swap_remove(0))
}

struct Sample {
    index: usize,
    inputs: Vec<Tensor>,
    /// By output: what the user's framework gave.
    expected: Vec<Option<Tensor>>,
    /// Whether the source's results are so little use that other inputs should be tried.
    is_futile: fn(&[Reals]) -> bool,
}

struct Pair<'a> {
    source: Runner<'a>,
    artifact: Runner<'a>,
    /// By output, in a lossy build.
    meters: Vec<Meter>,
}

pub(super) struct Comparison<'a> {
    pairs: Vec<Pair<'a>>,
    /// The variables of the source and of the artifact.
    states: [State; 2],
    tolerance: Tolerance,
    device: &'a Device,
    file_samples: usize,
    seeded_samples: usize,
    met_reference: bool,
}

impl<'a> Comparison<'a> {
    pub fn new(
        source: &Module,
        artifact: &Module,
        pairs: Vec<(&'a Signature, &'a Signature)>,
        device: &'a Device,
    ) -> Self {
        let is_only = pairs.len() == 1;
        let prepare = |(source, artifact): (&'a Signature, &'a Signature)| {
            let meter = |(name, &output): (&String, _)| {
                let name = if is_only { name } else { &format!("{}/{name}", source.name) };
                Meter::new(name, &source.graph, output)
            };
            let outputs = source.outputs.iter().zip(source.graph.outputs());
            let meters = outputs.filter(|_| device.quantization.is_some()).map(meter).collect();
            let (source, artifact) = rayon::join(|| Runner::new(source), || Runner::new(artifact));
            Pair { source, artifact, meters }
        };
        Self {
            pairs: pairs.into_iter().map(prepare).collect(),
            states: [source, artifact].map(|module| State::new(&module.variables)),
            tolerance: Tolerance::of(source),
            device,
            file_samples: 0,
            seeded_samples: 0,
            met_reference: false,
        }
    }

    /// Compares one signature on one sample.
    pub fn run(&mut self, signature: usize, feed: &Feed, round: usize) -> Result<(), Stop> {
        let source = self.pairs[signature].source.signature;
        if let Feed::File(samples, indices) = feed {
            let index = indices[round];
            self.file_samples += 1;
            let (inputs, expected) = (samples.inputs(index)?, samples.outputs(index)?);
            return match self.attempt(signature, &Sample { index, inputs, expected, is_futile: |_| false })? {
                Some(obstacle) => Err(error!(InvalidSpec, "the source can't run sample {index}: {obstacle}").into()),
                None => Ok(()),
            };
        }
        let mut last_obstacle = String::new();
        for style in STYLES {
            let is_futile: fn(&[Reals]) -> bool = match style {
                Style::Zero => |outputs| !outputs.is_empty() && outputs.iter().all(Reals::is_void),
                _ => |outputs| outputs.iter().any(Reals::is_void),
            };
            let inputs = seeded::inputs(source, round, style);
            let sample = Sample { index: round, inputs, expected: Vec::new(), is_futile };
            let Some(obstacle) = self.attempt(signature, &sample)? else {
                self.seeded_samples += 1;
                return Ok(());
            };
            last_obstacle = obstacle;
        }
        Err(Stop::Skipped(format!("the source doesn't run on seeded inputs ({last_obstacle}): give some with --check")))
    }

    /// Gives what keeps the source from making use of these inputs, if anything does.
    fn attempt(&mut self, signature: usize, sample: &Sample) -> Result<Option<String>, Stop> {
        let Sample { index, inputs, expected, is_futile } = sample;
        let Pair { source, artifact, meters } = &mut self.pairs[signature];
        let (signature, [before, artifact_state]) = (source.signature, self.states.clone());
        let (wanted, got) = rayon::join(
            || source.run(signature, inputs, before.clone()),
            || artifact.run(signature, inputs, artifact_state),
        );
        let ((wanted, source_state), (got, artifact_state)) = match (wanted, got) {
            (Err(limit), _) | (Ok(_), Err(limit)) if limit.reason == Reason::UnsupportedOps => {
                return Err(Stop::Skipped(limit.message));
            }
            (Err(obstacle), _) => return Ok(Some(obstacle.message)),
            (Ok((wanted, _)), _) if is_futile(&wanted) => {
                return Ok(Some("an output has no finite value".into()));
            }
            (_, Err(cause)) => {
                return Err(error!(CheckFailed, "the artifact fails where the source runs: {cause}").into());
            }
            (Ok(wanted), Ok(got)) => (wanted, got),
        };

        let disturbed = std::cell::LazyCell::new(|| {
            let runs = (0..DISTURBED_RUNS).map(|seed| source.run(signature, inputs, before.clone().disturbed(seed)));
            runs.flatten().map(|(outputs, _)| outputs).collect_vec()
        });
        let mismatch = |output: usize, wanted: &Reals, got: &Reals| {
            self.tolerance.compare(wanted, got, &[])?;
            self.tolerance.compare(wanted, got, &disturbed.iter().map(|outputs| &outputs[output]).collect_vec())
        };
        for (output, (name, wanted, got)) in izip!(&signature.outputs, &wanted, &got).enumerate() {
            if let Some(expected) = expected.get(output).and_then(Option::as_ref) {
                let expected = Reals::of(expected, &signature.graph.ty(signature.graph.outputs()[output]).element);
                // A lossy artifact can't match closely, but the graph that it was made from must.
                if let Some(mismatch) = mismatch(output, &expected, if meters.is_empty() { got } else { wanted }) {
                    let advice = "see that the file is from this model, with its samples in order";
                    let place = format!("in sample {index} of the check file, output {name:?}");
                    return Err(error!(CheckFailed, "{place} {mismatch}: {advice}").into());
                }
                self.met_reference = true;
            }
            match meters.get_mut(output) {
                Some(meter) if wanted.dims == got.dims => meter.add(&wanted.values, &got.values),
                // A count that depends on the data may change with precision.
                Some(_) if !signature.graph.shape(signature.graph.outputs()[output]).is_fixed() => {}
                _ => {
                    if let Some(mismatch) = mismatch(output, wanted, got) {
                        let advice = "this is a fault in the compiler; please report it with the model";
                        return Err(error!(CheckFailed, "the artifact's output {name:?} {mismatch}: {advice}").into());
                    }
                }
            }
        }
        self.states = [source_state, artifact_state];
        Ok(None)
    }

    pub fn conclude(self, report: &mut DeviceReport) -> Result<()> {
        let (subject, verification) = match self.met_reference {
            true => ("the check file and the source", Verification::Reference),
            false => ("the source", Verification::SelfCheck),
        };
        let counts = [(self.file_samples, "given"), (self.seeded_samples, "seeded")].into_iter().filter(|it| it.0 > 0);
        let samples = counts.map(|(count, kind)| format!("{count} {kind} sample{}", if count == 1 { "" } else { "s" }));
        report.verification = verification;
        report.verification_note = Some(format!("compared with {subject} on {}", samples.format(" and ")));

        // The distance between two class numbers means nothing, so they count only where there is nothing else.
        let (real, discrete): (Vec<_>, Vec<_>) = self.pairs.iter().flat_map(Pair::metered).partition(|it| it.1);
        let meters = if real.is_empty() { &discrete } else { &real };
        let outputs = meters.iter().flat_map(|(meter, _)| meter.ratios()).collect_vec();
        let Some(worst) = outputs.iter().min_by(|a, b| a.snr_db.total_cmp(&b.snr_db)) else { return Ok(()) };
        let finding = format!("output {:?} has a signal-to-noise ratio of only {:.1} dB", worst.name, worst.snr_db);
        let advice = "keep more precision with --min-snr, --keep-float or another mode";
        if self.device.budget.min_snr_db.is_none() {
            let is_noise = |(meter, _): &(&Meter, bool)| meter.whole_db() <= 0.0;
            let is_useless = self.file_samples > 0 && !real.is_empty() && real.iter().all(is_noise);
            let overflows = real.iter().any(|(meter, _)| meter.overflowed());
            ensure!(!is_useless && !overflows, CheckFailed, "{finding}: {advice}");
            report.notes.extend((worst.snr_db < POOR_DB).then(|| format!("{finding}: {advice}")));
        }
        let accuracy = report.accuracy.get_or_insert_default();
        (accuracy.snr_db, accuracy.outputs) = (worst.snr_db, outputs);
        Ok(())
    }
}

impl Pair<'_> {
    /// Each meter, and whether its output holds reals.
    fn metered(&self) -> impl Iterator<Item = (&Meter, bool)> {
        let graph = &self.source.signature.graph;
        let is_real = |&output| graph.dtype(output).is_float() || graph.ty(output).quant().is_some();
        self.meters.iter().zip(graph.outputs().iter().map(is_real))
    }
}
