//! Each file in `cases/` holds small graphs. A line `# => ops` before one lists the ops that the passes must leave of
//! it, and its results must not change.

use itertools::Itertools;

use super::*;
use crate::{
    Profile,
    interpret::{Program, State},
    ir::{Activation, DType, Signature, Tensor, text},
};

fn ops(graph: &Graph) -> String {
    let describe = |node: &Node| match node.op.activation() {
        Activation::None => node.op.name(),
        activation => format!("{}+{activation:?}", node.op.name()),
    };
    graph.nodes().filter(|node| !matches!(node.op, Op::Constant(_))).map(describe).join(" ")
}

/// The results of three calls in a row, so that state counts.
fn results(module: &Module, signature: &Signature) -> Vec<Tensor> {
    let (graph, mut rng, mut state) = (&signature.graph, fastrand::Rng::with_seed(7), State::new(&module.variables));
    let program = Program::new(graph);
    let call = |_| {
        let sample = |&input| {
            let (dtype, dims) = (graph.dtype(input), graph.shape(input).nominal());
            let number = |_| if dtype == DType::F32 { rng.f64() * 4.0 - 2.0 } else { f64::from(rng.u8(..4)) };
            Tensor::from_f64s(dtype, &dims, (0..dims.iter().product()).map(number))
        };
        program.run(&graph.inputs().iter().map(sample).collect_vec(), &mut state).unwrap()
    };
    (0..3).flat_map(call).collect()
}

/// How the results of two signatures differ beyond rounding.
pub(super) fn differences(old: (&Module, &Signature), new: (&Module, &Signature)) -> Vec<String> {
    let is_near = |(a, b): (f64, f64)| (a - b).abs() <= 1e-4 * a.abs().max(1.0);
    let differ = |(a, b): &(Tensor, Tensor)| {
        (a.dtype(), a.dims()) != (b.dtype(), b.dims()) || !a.to_f64s().into_iter().zip(b.to_f64s()).all(is_near)
    };
    let pairs = results(old.0, old.1).into_iter().zip_eq(results(new.0, new.1));
    pairs.filter(differ).map(|(a, b)| format!("{} gives {b:?}, not {a:?}", old.1.name)).collect()
}

fn check(source: &str, transform: impl Fn(Module) -> Result<Module>) {
    let before = text::parse(source).unwrap();
    let after = transform(before.clone()).unwrap();
    let expected = source.lines().filter_map(|line| line.trim().strip_prefix("# =>")).map(str::trim);
    let mut faults = Vec::new();
    for ((old, new), expected) in before.signatures.iter().zip(&after.signatures).zip_eq(expected) {
        if ops(&new.graph) != expected {
            faults.push(format!("{} leaves `{}`, not `{expected}`", old.name, ops(&new.graph)));
        }
        faults.extend(differences((&before, old), (&after, new)));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

macro_rules! cases {
    ($($test:ident: $file:literal),* $(,)?) => {$(
        #[test]
        fn $test() {
            check(include_str!(concat!("cases/", $file, ".kir")), optimise);
        }
    )*};
}

cases! {
    needless_work_is_dropped: "simplify",
    decided_control_flow_and_constant_state_go: "control",
    layouts_need_the_fewest_transposes: "layout",
    layers_take_in_their_neighbours_only_where_that_is_exact: "fusion",
    composites_are_recognised_in_any_spelling: "composites",
    only_what_is_read_is_computed: "demand",
}

#[test]
fn layers_are_reshaped_where_the_cost_model_says_that_it_pays() {
    let device = Device::new("cpu", Profile::builtin("cpu").unwrap());
    check(include_str!("cases/tune.kir"), |module| specialise(optimise(module)?, &device));
}

#[test]
fn int64_is_narrowed_only_where_it_fits() {
    let source = "kir 1
        signature s(x: int32[4]) {
          wide = cast(x, to=int64)
          small = min(max(wide, 0), 9) * 3
          return a = cast(small, to=float32), b = cast(wide * wide, to=float32)
        }";
    let module = optimise(text::parse(source).unwrap()).unwrap();
    let graph = &module.signatures[0].graph;
    let cast_from = graph.outputs().iter().map(|&output| graph.dtype(graph.producer(output).unwrap().inputs[0]));
    assert_eq!(cast_from.collect_vec(), [DType::I32, DType::I64]);
}

#[test]
fn a_channel_goes_only_if_it_vanishes_in_rounding() {
    let channels = |last_weight: &str| {
        let source = format!(
            "kir 1
            # => FullyConnected+Relu FullyConnected
            signature s(x: float32[1,2]) {{
              h = relu(fully_connected(x, float32[4,2]{{1, 2, 1e-25, 1e-25, 0, 0, 1e-25, 0}}, float32[4]{{0, -1, 2, 0}}))
              return fully_connected(h, float32[1,4]{{1, 1, 1, {last_weight}}}, float32[1]{{1}})
            }}"
        );
        check(&source, optimise);
        let module = optimise(text::parse(&source).unwrap()).unwrap();
        let graph = &module.signatures[0].graph;
        graph.shape(graph.producer(graph.outputs()[0]).unwrap().inputs[0])[1].nominal()
    };
    assert_eq!((channels("1"), channels("1e25")), (1, 2));
}

#[test]
fn the_passes_keep_their_ordering_rules() {
    let position = |name| PASSES.iter().position(|pass| pass.name == name).unwrap_or_else(|| panic!("no pass {name}"));
    for &(first, second, why) in ORDER {
        assert!(position(first) < position(second), "{first} must run before {second}: {why}");
    }
}
