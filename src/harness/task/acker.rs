//! The acker: a bolt that every other task feeds, and that answers the spouts with control messages.

use super::pending::serial_of;
use super::tracking::{Ack, AckKind, Acks};
use super::{Bolt, Collector, TaskContext};
use crate::TaskId;
use crate::harness::control::{Message, Verdicts};
use crate::harness::flow::links::name_of;
use crate::harness::model::error::TaskResult;
use crate::mesh::Mesh;
use std::collections::hash_map::{Entry, HashMap};
use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Instant;

pub struct Acker {
    trees: Trees,
    next_expiry: Instant,
    mesh: Mesh,
    /// By worker.
    lanes: BTreeMap<usize, Lane>,
    waker: Waker,
}

/// The verdicts for one worker that have not been sent. One that is away holds up no other, and its spouts' pending
/// tuples bound what gathers.
#[derive(Default)]
struct Lane(VecDeque<Pin<Box<dyn Future<Output = ()>>>>);

impl Lane {
    fn poll(&mut self, waker: &Waker) {
        while self.0.front_mut().is_some_and(|it| it.as_mut().poll(&mut Context::from_waker(waker)).is_ready()) {
            self.0.pop_front();
        }
    }
}

impl Acker {
    pub fn new(mesh: Mesh, max_pending: usize) -> Self {
        let (trees, waker) = (Trees::new(max_pending), Waker::noop().clone());
        Self { trees, next_expiry: Instant::now(), mesh, lanes: BTreeMap::new(), waker }
    }

    /// Never waits for the spout, which may itself be waiting, by way of its bolts, for this acker.
    fn tell(&mut self, spout: TaskId, verdicts: Verdicts, out: &Collector<()>) {
        let (state, worker) = (&out.emitter.state, out.emitter.state.placement.worker_of(spout));
        if let Some(spout) = state.cells.get(&spout) {
            spout.mailbox.post(|mail| mail.verdicts.push(verdicts));
        } else if let Some(client) = self.mesh.client(&name_of(worker)) {
            let (lane, message) =
                (self.lanes.entry(worker).or_default(), Message::Verdicts(spout, verdicts).to_wire(0));
            // If the session is lost, the spout fails all of its pending tuples anyway.
            lane.0.push_back(Box::pin(async move { _ = client.send_async(message).await }));
            lane.poll(&self.waker);
        }
    }
}

impl Bolt for Acker {
    type Input = Acks;
    type Output = ();

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        self.waker = context.waker().clone();
        Ok(())
    }

    fn execute(&mut self, acks: Acks, out: &mut Collector<()>) -> TaskResult {
        // By spout, in order.
        let mut decided = Vec::<(TaskId, Verdicts)>::new();
        for ack in acks.iter() {
            let Some((spout, has_failed)) = self.trees.apply(ack) else { continue };
            let at = decided.binary_search_by_key(&spout, |entry| entry.0).unwrap_or_else(|at| {
                decided.insert(at, (spout, Verdicts::default()));
                at
            });
            let verdicts = &mut decided[at].1;
            if has_failed { &mut verdicts.failed } else { &mut verdicts.acked }.push(ack.root);
            if verdicts.len() == Verdicts::MOST {
                self.tell(spout, std::mem::take(verdicts), out);
            }
        }
        decided.into_iter().for_each(|(spout, verdicts)| self.tell(spout, verdicts, out));
        Ok(())
    }

    fn tick(&mut self, out: &mut Collector<()>) -> TaskResult {
        self.lanes.values_mut().for_each(|lane| lane.poll(&self.waker));
        let now = Instant::now();
        if now >= self.next_expiry {
            self.next_expiry = now + out.emitter.state.plan.config.ack_timeout / 2;
            self.trees.expire();
        }
        Ok(())
    }
}

const MOST_SLOTS: usize = 1 << 14;

/// The trees that one acker follows. Their steps come from different tasks, so they may arrive in any order.
///
/// A spout's serial numbers are consecutive, so a table by serial number is read in order. A map alone misses the
/// cache at each step.
struct Trees {
    /// With their roots. Its length is a power of two.
    slots: Box<[Option<(u64, Tree)>]>,
    /// Those whose slot was taken at their first step.
    others: HashMap<u64, Tree, BuildHasherDefault<RootHasher>>,
}

#[derive(Clone, Default)]
struct Tree {
    edges: u64,
    spout: Option<TaskId>,
    has_failed: bool,
    /// The calls of `expire` since its last step.
    age: u8,
}

impl Tree {
    #[inline]
    fn apply(&mut self, ack: Ack) -> Option<(TaskId, bool)> {
        (self.edges, self.age) = (self.edges ^ ack.edges, 0);
        match ack.kind {
            AckKind::Emitted { spout } => self.spout = Some(spout),
            AckKind::Acked => {}
            AckKind::Failed => self.has_failed = true,
        }
        self.spout.filter(|_| self.has_failed || self.edges == 0).map(|spout| (spout, self.has_failed))
    }

    /// Says whether it is still young enough to keep.
    fn grow_older(&mut self) -> bool {
        self.age += 1;
        self.age < 3
    }
}

impl Trees {
    pub fn new(max_pending: usize) -> Self {
        Self { slots: vec![None; max_pending.min(MOST_SLOTS).next_power_of_two()].into(), others: HashMap::default() }
    }

    /// Once the tree is decided, returns its spout and whether it has failed.
    #[inline]
    pub fn apply(&mut self, ack: Ack) -> Option<(TaskId, bool)> {
        let slot = &mut self.slots[serial_of(ack.root) as usize & (self.slots.len() - 1)];
        let tree = match slot {
            Some((root, tree)) if *root == ack.root => tree,
            None if self.others.is_empty() || !self.others.contains_key(&ack.root) => {
                &mut slot.insert((ack.root, Tree::default())).1
            }
            _ => return self.apply_to_other(ack),
        };
        tree.apply(ack).inspect(|_| *slot = None)
    }

    fn apply_to_other(&mut self, ack: Ack) -> Option<(TaskId, bool)> {
        let mut tree = match self.others.entry(ack.root) {
            Entry::Occupied(tree) => tree,
            vacant => vacant.insert_entry(Tree::default()),
        };
        tree.get_mut().apply(ack).inspect(|_| _ = tree.remove())
    }

    /// To be called every half timeout. It forgets old trees without a word: their spouts keep the time themselves,
    /// since an acker can be lost.
    pub fn expire(&mut self) {
        self.slots.iter_mut().for_each(|slot| _ = slot.take_if(|(_, tree)| !tree.grow_older()));
        self.others.retain(|_, tree| tree.grow_older());
        self.others.shrink_to(2 * self.others.len());
    }
}

/// Roots are spread evenly already, but those of one acker have their top bits in common.
#[derive(Default)]
struct RootHasher(u64);

impl Hasher for RootHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a root is a `u64`");
    }

    #[inline]
    fn write_u64(&mut self, root: u64) {
        self.0 = root ^ root << 32;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPOUT: TaskId = TaskId(9);
    const EMITTED: (u64, AckKind) = (0b001, AckKind::Emitted { spout: SPOUT });

    fn verdicts(steps: &[(u64, AckKind)]) -> Vec<Option<(TaskId, bool)>> {
        let mut trees = Trees::new(1);
        steps.iter().map(|&(edges, kind)| trees.apply(Ack { root: 7, edges, kind })).collect()
    }

    #[test]
    fn a_tree_is_acked_at_its_last_step_in_any_order() {
        let mut steps = [EMITTED, (0b111, AckKind::Acked), (0b010, AckKind::Acked), (0b100, AckKind::Acked)];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            rng.shuffle(&mut steps);
            assert_eq!(verdicts(&steps), [None, None, None, Some((SPOUT, false))]);
        }
    }

    #[test]
    fn a_failure_that_overtakes_the_spouts_own_step_is_not_forgotten() {
        assert_eq!(verdicts(&[(0b001, AckKind::Failed), EMITTED]), [None, Some((SPOUT, true))]);
    }

    #[test]
    fn an_undecided_tree_is_forgotten_at_the_third_rotation() {
        let mut trees = Trees::new(1);
        (0..2).for_each(|root| _ = trees.apply(Ack { root, edges: 1, kind: AckKind::Acked }));
        let sizes = [(); 3].map(|()| {
            trees.expire();
            trees.slots.iter().flatten().count() + trees.others.len()
        });
        assert_eq!(sizes, [2, 2, 0]);
    }

    #[test]
    fn trees_that_share_a_slot_are_each_decided_at_their_last_step() {
        let (mut trees, mut rng) = (Trees::new(4), fastrand::Rng::with_seed(1));
        let of_root = |root| [EMITTED, (0b011, AckKind::Acked), (0b010, AckKind::Acked)].map(|it| (root, it));
        let (mut steps, mut left) = (Vec::from_iter((0..200).flat_map(of_root)), [3; 200]);
        rng.shuffle(&mut steps);
        for (root, (edges, kind)) in steps {
            left[root] -= 1;
            let verdict = trees.apply(Ack { root: root as u64, edges, kind });
            assert_eq!(verdict, (left[root] == 0).then_some((SPOUT, false)));
        }
    }
}
