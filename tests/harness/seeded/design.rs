//! A random topology as plain data, and what a sequential program makes of it.

use fastrand::Rng;
use std::collections::BTreeMap;

/// A value, and its event time.
pub type Tuple = (u64, u64);
/// How often each value has reached the sink.
pub type Counts = BTreeMap<u64, u64>;

/// The time of results, and of outliers. No spout promises as much.
pub const FUTURE: u64 = 100_000;

pub fn key_of(&(value, _): &Tuple) -> u64 {
    value % 5
}

pub fn mix(a: u64, b: u64) -> u64 {
    Rng::with_seed(a.rotate_left(17) ^ b).u64(..)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Plain,
    Acking,
    Checkpoints,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Shuffle,
    LocalFirst,
    Fields,
    PartialKey,
    All,
    Global,
    Direct,
    Custom,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Stop,
    Reject,
    FailTuple,
    Restart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Spout {
        tuples: u64,
        is_tracked: bool,
    },
    /// Emits up to two tuples for each.
    Map,
    /// Passes tuples on, and emits one more in `finish`.
    Trailer,
    /// Holds tuples, and passes them on in batches.
    Batch {
        size: usize,
        until_finish: bool,
    },
    /// Emits each key's sum in `finish`.
    Sum,
    /// Fails some tuples: once if they are replayed, and otherwise for good.
    Flaky(Policy),
    /// Emits each key's sum for each window.
    TimeWindows {
        size: u64,
        slide: u64,
    },
    /// Passes each window's tuples on.
    CountWindows {
        size: u64,
    },
}

#[derive(Clone, Debug)]
pub struct Node {
    pub kind: Kind,
    pub tasks: usize,
    pub inputs: Vec<(usize, Route)>,
    pub is_slow: bool,
    /// Whether it emits only tracked tuples before `finish`, and whether it may emit any.
    pub is_replayed: bool,
    pub has_tracked: bool,
    /// Whether its tuples keep the promises of event time.
    is_timely: bool,
}

impl Node {
    pub fn is_keyed(&self) -> bool {
        self.inputs.iter().all(|input| input.1 == Route::Fields)
    }

    pub fn can_rescale(&self) -> bool {
        match self.kind {
            Kind::Map | Kind::Trailer | Kind::Flaky(_) => self.inputs.iter().all(|input| input.1 != Route::All),
            Kind::Batch { .. } | Kind::Sum => self.is_keyed(),
            _ => false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Design {
    pub seed: u64,
    pub mode: Mode,
    /// Each takes only from earlier ones. The sink takes from all that no other does.
    pub nodes: Vec<Node>,
    pub sink_tasks: usize,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Design {
    pub fn random(seed: u64, has_losses: bool, rng: &mut Rng) -> Self {
        let mode = pick(rng, &[Mode::Plain, Mode::Acking, Mode::Acking, Mode::Checkpoints, Mode::Checkpoints]);
        let mut design = Self { seed, mode, nodes: Vec::new(), sink_tasks: rng.usize(1..3) };
        for _ in 0..rng.usize(1..3) {
            let is_tracked = (mode == Mode::Acking) != (rng.u8(..8) == 0);
            design.nodes.push(Node {
                kind: Kind::Spout { tuples: pick(rng, &[0, 7, 40, 90, 150]), is_tracked },
                tasks: rng.usize(1..3),
                inputs: Vec::new(),
                is_slow: false,
                is_replayed: is_tracked && mode == Mode::Acking,
                has_tracked: is_tracked,
                is_timely: true,
            });
        }
        let count = design.nodes.len() + rng.usize(1..5);
        while design.nodes.len() < count {
            design.nodes.extend(design.random_bolt(has_losses, rng));
        }
        design
    }

    /// `None` for one that has no promise to check, however well the harness works.
    fn random_bolt(&self, has_losses: bool, rng: &mut Rng) -> Option<Node> {
        use Route::*;
        let (size, is_acking) = (rng.u64(1..30), self.mode == Mode::Acking);
        let kinds = [
            Kind::Map,
            Kind::Trailer,
            Kind::Batch { size: size as usize, until_finish: !is_acking && rng.bool() },
            Kind::Sum,
            Kind::Flaky(pick(
                rng,
                &[Policy::Reject, Policy::FailTuple, Policy::Restart, Policy::Restart, Policy::Stop],
            )),
            Kind::TimeWindows { size, slide: size.div_ceil(rng.u64(1..4)) },
            Kind::CountWindows { size },
        ];
        let kind = pick(rng, &kinds);
        let routes: &[_] = match kind {
            Kind::Sum => &[Fields],
            Kind::TimeWindows { .. } if rng.bool() => &[Global],
            Kind::TimeWindows { .. } => &[Fields],
            _ => &[Shuffle, LocalFirst, Fields, Fields, PartialKey, All, Global, Direct, Custom],
        };
        let sources =
            BTreeMap::from_iter((0..rng.usize(1..3)).map(|_| (rng.usize(..self.nodes.len()), pick(rng, routes))));
        let all = |holds: fn(&Node) -> bool| sources.keys().all(|&source| holds(&self.nodes[source]));
        let (is_timely, has_tracked) = (all(|it| it.is_timely), !all(|it| !it.has_tracked));
        let is_sound = match kind {
            // Replays would count twice, and a restart would lose what was acked.
            Kind::Sum => !is_acking || !has_tracked && !has_losses,
            Kind::TimeWindows { .. } | Kind::CountWindows { .. } if is_acking && has_tracked => rng.u8(..10) == 0,
            Kind::TimeWindows { .. } => is_timely && !(is_acking && has_losses),
            Kind::Flaky(Policy::Restart) if self.mode == Mode::Checkpoints => false,
            Kind::Flaky(Policy::Stop) => rng.u8(..4) == 0,
            Kind::Flaky(_) if is_acking => all(|it| it.is_replayed) || !has_tracked,
            _ => true,
        };
        is_sound.then(|| Node {
            kind,
            tasks: rng.usize(1..4),
            is_slow: rng.u8(..4) == 0,
            is_replayed: all(|it| it.is_replayed) && kind != Kind::Trailer,
            has_tracked: has_tracked && kind != Kind::Sum,
            is_timely: is_timely && !matches!(kind, Kind::CountWindows { .. }),
            inputs: sources.clone().into_iter().collect(),
        })
    }

    pub fn leaves(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes.iter().flat_map(|it| &it.inputs).all(|input| input.0 != node))
    }

    /// A spout's tuple. Its time is up to nine ahead of its position, which is what the spout promises.
    pub fn tuple(&self, node: usize, task: usize, position: u64) -> Tuple {
        let value = mix(mix(self.seed, (node * 10 + task) as u64), position);
        (value, if value.is_multiple_of(61) { FUTURE } else { position + value % 10 })
    }

    pub fn expected(&self) -> Counts {
        let mut outputs = Vec::<Vec<Tuple>>::new();
        for (number, node) in self.nodes.iter().enumerate() {
            let copies = |route| if route == Route::All { node.tasks } else { 1 };
            let input = node.inputs.iter().flat_map(|&(source, route)| outputs[source].repeat(copies(route)));
            let output = match node.kind {
                Kind::Spout { tuples, .. } => {
                    (0..node.tasks).flat_map(|task| (0..tuples).map(move |at| self.tuple(number, task, at))).collect()
                }
                Kind::Map => input.flat_map(|tuple| map(number, tuple)).collect(),
                Kind::Trailer => input.chain([(number as u64, FUTURE)]).collect(),
                Kind::Batch { .. } | Kind::CountWindows { .. } => input.collect(),
                Kind::Sum => sums(input, 0, FUTURE),
                Kind::Flaky(_) => input.filter(|tuple| node.is_replayed || !is_poison(number, tuple)).collect(),
                Kind::TimeWindows { size, slide } => {
                    let mut windows = BTreeMap::<u64, Vec<Tuple>>::new();
                    for tuple in input {
                        let starts = ((tuple.1 + 1).saturating_sub(size)..=tuple.1).filter(|start| start % slide == 0);
                        starts.for_each(|start| windows.entry(start).or_default().push(tuple));
                    }
                    windows.into_iter().flat_map(|(start, tuples)| sums(tuples, start, start + size - 1)).collect()
                }
            };
            outputs.push(output);
        }
        let mut counts = Counts::new();
        self.leaves().flat_map(|leaf| &outputs[leaf]).for_each(|tuple| *counts.entry(tuple.0).or_default() += 1);
        counts
    }
}

pub fn map(node: usize, (value, time): Tuple) -> impl Iterator<Item = Tuple> {
    (0..mix(value, node as u64) % 3).map(move |copy| (mix(value, copy), time))
}

pub fn is_poison(node: usize, tuple: &Tuple) -> bool {
    mix(tuple.0, node as u64).is_multiple_of(23)
}

/// One tuple for each key.
pub fn sums(tuples: impl IntoIterator<Item = Tuple>, salt: u64, time: u64) -> Vec<Tuple> {
    let mut sums = BTreeMap::<u64, u64>::new();
    for tuple in tuples {
        let sum = sums.entry(key_of(&tuple)).or_default();
        *sum = sum.wrapping_add(tuple.0);
    }
    sums.into_values().map(|sum| (mix(sum, salt), time)).collect()
}
