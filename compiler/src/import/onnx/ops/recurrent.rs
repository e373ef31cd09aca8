//! RNN, GRU and LSTM, as scans. TFLite's fused LSTMs keep their state between calls, so they are not the same thing.

use itertools::Itertools;

use super::{
    Rule::*,
    Rules,
    body::{self, Closure},
    elementwise::thresholded_relu,
    indexing::reverse_rows,
    shape::filled,
    slicing::parts,
};
use crate::{
    Result,
    error::{ensure, refuse},
    import::{
        lower::{self, index, math},
        onnx::{node::Node, proto::Kind},
    },
    ir::{Activation, Builder, Compare, DType, Dim, Op, Shape, Type, Unary, Value},
};

pub(super) const RULES: Rules = &[
    ("GRU", Many(|b, n| recurrent(b, n, Cell::Gru { resets_after: n.flag("linear_before_reset", false)? }))),
    ("LSTM", Many(|b, n| recurrent(b, n, Cell::Lstm { is_coupled: n.flag("input_forget", false)? }))),
    ("RNN", Many(|b, n| recurrent(b, n, Cell::Plain))),
];

#[derive(Clone, Copy)]
enum Cell {
    Plain,
    /// The gates are update, reset and candidate.
    Gru {
        resets_after: bool,
    },
    /// The gates are input, output, forget and candidate.
    Lstm {
        is_coupled: bool,
    },
}

impl Cell {
    /// The numbers of gates and of states, and the default functions.
    fn parts(self) -> (usize, usize, &'static [&'static str]) {
        match self {
            Self::Plain => (1, 1, &["tanh"]),
            Self::Gru { .. } => (3, 1, &["sigmoid", "tanh"]),
            Self::Lstm { .. } => (4, 2, &["sigmoid", "tanh", "tanh"]),
        }
    }
}

struct Function {
    name: String,
    alpha: f64,
    beta: f64,
}

impl Function {
    /// Those of all directions. The alphas and betas go, in order, to the functions that take one.
    fn read_all(n: &Node, defaults: &[&str], directions: usize) -> Result<Vec<Self>> {
        let names: Vec<String> = match n.attribute("activations", Kind::Texts)?.filter(|it| !it.texts.is_empty()) {
            Some(names) => names.texts.iter().map(|name| String::from_utf8_lossy(name).to_lowercase()).collect(),
            None => defaults.repeat(directions).into_iter().map(String::from).collect(),
        };
        ensure!(names.len() >= defaults.len() * directions, InvalidModel, "it has only {} activations", names.len());
        let mut alphas = n.floats("activation_alpha")?.unwrap_or_default().iter().copied();
        let mut betas = n.floats("activation_beta")?.unwrap_or_default().iter().copied();
        let function = |name: String| {
            let (alpha, beta) = match &*name {
                "affine" => (Some(1.0), Some(0.0)),
                "scaledtanh" => (Some(1.0), Some(1.0)),
                "hardsigmoid" => (Some(0.2), Some(0.5)),
                "leakyrelu" => (Some(0.01), None),
                "thresholdedrelu" | "elu" => (Some(1.0), None),
                _ => (None, None),
            };
            let alpha = alpha.map_or(0.0, |default| alphas.next().unwrap_or(default)).into();
            Self { name, alpha, beta: beta.map_or(0.0, |default| betas.next().unwrap_or(default)).into() }
        };
        Ok(names.into_iter().map(function).collect())
    }

    fn apply(&self, b: &mut Builder, x: Value) -> Result<Value> {
        match &*self.name {
            "tanh" => b.unary(Unary::Tanh, x),
            "sigmoid" => b.unary(Unary::Sigmoid, x),
            "relu" => b.op(Op::RELU, &[x]),
            "affine" => math::affine(b, x, self.alpha, self.beta),
            "leakyrelu" => b.op(Op::LeakyRelu { alpha: self.alpha as f32 }, &[x]),
            "thresholdedrelu" => thresholded_relu(b, x, self.alpha),
            "scaledtanh" => {
                b.mul(x, self.beta).and_then(|x| b.unary(Unary::Tanh, x)).and_then(|x| b.mul(x, self.alpha))
            }
            "hardsigmoid" => math::hard_sigmoid(b, x, self.alpha, self.beta),
            "elu" => math::elu(b, x, self.alpha),
            "softsign" => math::softsign(b, x),
            "softplus" => math::softplus(b, x),
            other => refuse!(UnsupportedOps, "activation {other:?}"),
        }
    }
}

fn recurrent(b: &mut Builder, n: &Node, cell: Cell) -> Result<Vec<Value>> {
    n.ignore(&["output_sequence"]);
    let directions: &[bool] =
        n.choice("direction", &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])])?;
    let (gates, state_count, defaults) = cell.parts();
    let (functions, clip) =
        (Function::read_all(n, defaults, directions.len())?, n.float("clip", f32::INFINITY)? as f32);
    let (hidden, batch_axis) = (lower::size(b, n.input(2)?, 2)?, usize::from(!n.flag("layout", false)?));
    ensure!(
        n.count("hidden_size", Some(hidden as i64))? == hidden,
        InvalidModel,
        "its weights are for a size of {hidden}"
    );
    // From here on, time comes first.
    let x = b.move_axis(n.input(0)?, batch_axis, 1)?;
    let [steps, batch, _] = lower::dims(b, x)?;
    let is_full = |lengths: &Value| steps.fixed().is_some_and(|steps| b.as_splat(*lengths) == Some(steps as f64));
    let lengths = n.optional(4)?.filter(|lengths| !is_full(lengths)).map(|it| b.cast(it, DType::I32)).transpose()?;

    let mut results = vec![Vec::new(); 1 + state_count];
    for (direction, &is_reversed) in directions.iter().enumerate() {
        let share = |b: &mut Builder, input: usize, axis: usize| {
            let own = |all| b.slice(all, axis, direction, 1).and_then(|own| b.squeeze(own, &[axis]));
            n.optional(input)?.map(own).transpose()
        };
        let (Some(weights), Some(recurrence)) = (share(b, 1, 0)?, share(b, 2, 0)?) else {
            refuse!(InvalidModel, "its weights are missing")
        };
        let biases =
            share(b, 3, 0)?.map_or_else(|| filled(b, DType::F32, &[Dim::Fixed(2 * gates * hidden)], 0.0), Ok)?;
        let biases = parts(b, biases, 0, [gates * hidden; 2][..].into())?;
        let states = (0..state_count).map(|state| match share(b, 5 + state, 1 - batch_axis)? {
            Some(initial) => b.reshape(initial, &[batch, Dim::Fixed(hidden)]),
            None => zero_state(b, x, hidden),
        });
        let states: Vec<Value> = states.try_collect()?;
        let turned = |b: &mut Builder, x: Value| match lengths {
            _ if !is_reversed => Ok(x),
            None => b.op(Op::Reverse { axis: 0 }, &[x]),
            Some(lengths) => {
                b.move_axis(x, 0, 1).and_then(|x| reverse_rows(b, x, lengths)).and_then(|x| b.move_axis(x, 0, 1))
            }
        };

        // The inputs' part of every gate is one product, outside the loop.
        let ordered = turned(b, x)?;
        let mut sequences = vec![dense(b, ordered, weights, biases[0])?];
        if let Some(lengths) = lengths {
            let (times, lengths) = (index::positions(b, x, 0)?, b.unsqueeze(lengths, 1)?);
            sequences.push(b.compare(Compare::Less, times, lengths)?);
        }
        let rows: Vec<_> = sequences.iter().map(|&sequence| body::row_type(b, sequence)).try_collect()?;
        let mut closure = Closure::new(b, &[body::types(b, &states), rows].concat())?;
        let step = Step {
            recurrence: closure.capture(b, recurrence)?,
            bias: closure.capture(b, biases[1])?,
            peepholes: share(b, 7, 0)?.map(|peepholes| closure.capture(b, peepholes)).transpose()?,
            functions: &functions[direction * defaults.len()..],
            hidden,
            clip,
        };
        let mut next = step.masked(&mut closure.b, cell, &closure.arguments)?;
        next.truncate(state_count + usize::from(n.wants(0)));
        let last = body::scan(b, &closure.finish(&next), &states, &sequences)?;
        results[0].push(last.get(state_count).map_or(Ok(last[0]), |&outputs| turned(b, outputs))?);
        results[1..].iter_mut().zip(last).for_each(|(states, state)| states.push(state));
    }
    let outputs = b.stack(&results[0], 1)?;
    let outputs = if batch_axis == 0 { b.move_axis(outputs, 2, 0)? } else { outputs };
    std::iter::once(Ok(outputs)).chain(results[1..].iter().map(|states| b.stack(states, 1 - batch_axis))).collect()
}

fn zero_state(b: &mut Builder, x: Value, hidden: usize) -> Result<Value> {
    let (batch, row) = (index::length(b, x, 1)?, Type::new(DType::F32, Shape::of(&[hidden])));
    body::buffer(b, batch, &row)
}

fn dense(b: &mut Builder, x: Value, weights: Value, bias: Value) -> Result<Value> {
    b.op(Op::FullyConnected { activation: Activation::None }, &[x, weights, bias])
}

/// One step in one direction.
struct Step<'a> {
    recurrence: Value,
    bias: Value,
    peepholes: Option<Value>,
    functions: &'a [Function],
    hidden: usize,
    clip: f32,
}

impl Step<'_> {
    /// Maps the states, the inputs' part and perhaps a mask to the next states and the output. Past a sequence's end,
    /// the states stay and the output is zero.
    fn masked(&self, b: &mut Builder, cell: Cell, arguments: &[Value]) -> Result<Vec<Value>> {
        let (states, rest) = arguments.split_at(cell.parts().1);
        let mut next = match cell {
            Cell::Plain => vec![self.all_gates(b, states[0], rest[0]).and_then(|sum| self.activate(b, 0, sum))?],
            Cell::Gru { resets_after } => vec![self.gru(b, states[0], rest[0], resets_after)?],
            Cell::Lstm { is_coupled } => self.lstm(b, [states[0], states[1]], rest[0], is_coupled)?.into(),
        };
        next.push(next[0]);
        let Some(&is_active) = rest.get(1) else { return Ok(next) };
        let idle = [states, &[b.scalar(DType::F32, 0.0)]].concat();
        next.into_iter().zip(idle).map(|(active, idle)| b.select(is_active, active, idle)).collect()
    }

    fn all_gates(&self, b: &mut Builder, state: Value, given: Value) -> Result<Value> {
        let recurred = dense(b, state, self.recurrence, self.bias)?;
        b.add(given, recurred)
    }

    fn activate(&self, b: &mut Builder, function: usize, x: Value) -> Result<Value> {
        let x = if self.clip.is_finite() { b.op(Op::Clamp { min: -self.clip, max: self.clip }, &[x])? } else { x };
        self.functions[function].apply(b, x)
    }

    fn gru(&self, b: &mut Builder, state: Value, given: Value, resets_after: bool) -> Result<Value> {
        let sizes = [2 * self.hidden, self.hidden];
        let [given, weights, biases] = [(given, 1), (self.recurrence, 0), (self.bias, 0)].map(|(whole, axis)| {
            Ok::<_, crate::Error>([b.slice(whole, axis, 0, sizes[0])?, b.slice(whole, axis, sizes[0], sizes[1])?])
        });
        let (given, weights, biases) = (given?, weights?, biases?);
        let recurred = dense(b, state, weights[0], biases[0])?;
        let gates = b.add(given[0], recurred)?;
        let gates = self.activate(b, 0, gates)?;
        let (update, reset) = (b.slice(gates, 1, 0, self.hidden)?, b.slice(gates, 1, self.hidden, self.hidden)?);
        let recurred = match resets_after {
            true => dense(b, state, weights[1], biases[1]).and_then(|recurred| b.mul(reset, recurred))?,
            false => b.mul(reset, state).and_then(|kept| dense(b, kept, weights[1], biases[1]))?,
        };
        let candidate = b.add(given[1], recurred)?;
        let candidate = self.activate(b, 1, candidate)?;
        let change = b.sub(state, candidate)?;
        let kept = b.mul(update, change)?;
        b.add(candidate, kept)
    }

    fn lstm(&self, b: &mut Builder, [state, memory]: [Value; 2], given: Value, is_coupled: bool) -> Result<[Value; 2]> {
        let gates = self.all_gates(b, state, given)?;
        let gates = parts(b, gates, 1, [self.hidden; 4].into())?;
        let gate = |b: &mut Builder, index: usize, memory: Value| {
            let Some(peepholes) = self.peepholes else { return self.activate(b, 0, gates[index]) };
            let weights = b.slice(peepholes, 0, index * self.hidden, self.hidden)?;
            let seen = b.mul(memory, weights)?;
            let sum = b.add(gates[index], seen)?;
            self.activate(b, 0, sum)
        };
        let (input, candidate) = (gate(b, 0, memory)?, self.activate(b, 1, gates[3])?);
        let forget = if is_coupled { math::affine(b, input, -1.0, 1.0)? } else { gate(b, 2, memory)? };
        let (kept, added) = (b.mul(forget, memory)?, b.mul(input, candidate)?);
        let memory = b.add(kept, added)?;
        let (output, squashed) = (gate(b, 1, memory)?, self.functions[2].apply(b, memory)?);
        Ok([b.mul(output, squashed)?, memory])
    }
}
