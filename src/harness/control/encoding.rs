//! Control messages as bytes: the number of their attempt, their kind, and then each field in turn.

use super::{Attempt, Farewell, Heartbeat, Message, Orders, Phase, Standing, Verdicts, Wait};
use crate::harness::model::report::{TaskMetrics, TaskStatus};
use crate::{TaskId, TaskMessage};
use bytes::Buf;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

/// The source and target of every control message, since each is between two supervisors.
const NO_TASK: TaskId = TaskId(u32::MAX);

impl Message {
    pub fn to_wire(&self, attempt: u64) -> TaskMessage {
        let mut payload = Vec::new();
        attempt.put(&mut payload);
        self.put(&mut payload);
        TaskMessage::control(NO_TASK, NO_TASK, payload)
    }

    /// The attempt that it was sent in, and the message.
    pub fn from_wire(mut payload: &[u8]) -> Option<(u64, Self)> {
        Field::take(&mut payload).filter(|_| payload.is_empty())
    }
}

/// Not `Codec`, which would be public for each of these types.
trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);

    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

/// Types that fit in a little-endian `u64`, each with its way there and back.
macro_rules! words {
    ($($kind:ty: $to:expr, $from:expr;)*) => {$(
        impl Field for $kind {
            fn put(&self, out: &mut Vec<u8>) {
                let to: fn(Self) -> u64 = $to;
                out.extend_from_slice(&to(*self).to_le_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                bytes.try_get_u64_le().ok().and_then($from)
            }
        }
    )*};
}

words! {
    u64: u64::from, Some;
    usize: |it| it as u64, |word| word.try_into().ok();
    bool: u64::from, |word| Some(word != 0);
    char: u64::from, |word| char::from_u32(word.try_into().ok()?);
    f64: f64::to_bits, |word| Some(f64::from_bits(word));
    Duration: |it| it.as_nanos().try_into().unwrap_or(u64::MAX), |word| Some(Duration::from_nanos(word));
    TaskId: |it| it.0.into(), |word| word.try_into().ok().map(TaskId);
    Phase: |it| it as u64, |word| PHASES.into_iter().find(|&it| it as u64 == word);
    TaskStatus: |it| it as u64, |word| STATUSES.into_iter().find(|&it| it as u64 == word);
}

const PHASES: [Phase; 4] = [Phase::Starting, Phase::Running, Phase::Stopping, Phase::Draining];
const STATUSES: [TaskStatus; 7] = {
    use TaskStatus::*;
    [Starting, Running, Inactive, Exhausted, Finished, Stopped, Failed]
};

macro_rules! records {
    ($($kind:ty { $($field:ident),* })*) => {$(
        impl Field for $kind {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Field::take(bytes)?),* })
            }
        }
    )*};
}

records! {
    Range<u64> { start, end }
    Orders { phase, switches, has_untracked, unmended }
    Wait { serial, per_tuple }
    Heartbeat { status, is_stuck, overload, confirmed_wait, saved, uptime, metrics }
    TaskMetrics {
        emitted, executed, acked, failed, skipped, restarts, queue_fill, serialize_time, deserialize_time, execute_time,
        blocked_time, counters, gauges
    }
    Standing { worker, workers, orders, reaches_all, attempt, run, losses, last_checkpoint }
    Attempt { number, run, stamp, checkpoint }
    Verdicts { acked, failed }
    Farewell { worker, failure }
}

macro_rules! messages {
    ($($tag:literal $kind:ident($($field:ident),*))*) => {
        impl Field for Message {
            fn put(&self, out: &mut Vec<u8>) {
                match self {$(
                    Self::$kind($($field),*) => {
                        out.push($tag);
                        $($field.put(out);)*
                    }
                )*}
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                match bytes.try_get_u8().ok()? {
                    $($tag => {
                        $(let $field = Field::take(bytes)?;)*
                        Some(Self::$kind($($field),*))
                    })*
                    _ => None,
                }
            }
        }
    };
}

messages! {
    1 Verdicts(spout, verdicts)
    2 Heartbeat(task, beat)
    3 Standing(standing)
    4 Orders(orders)
    5 Wait(spout, wait)
    6 Farewell(farewell)
    7 Losses(worker, count)
    8 Settled(spout, serials)
    9 BatchSize(bolt, size)
    10 Attempt(attempt)
    11 Checkpoint(id)
}

impl<A: Field, B: Field> Field for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::take(bytes)?, B::take(bytes)?))
    }
}

/// A count, and then the items. It grows as they are decoded, so a false count allocates nothing.
macro_rules! sequences {
    ($([$($generics:tt)*] $kind:ty: $items:expr, $collect:expr;)*) => {$(
        impl<$($generics)*> Field for $kind {
            fn put(&self, out: &mut Vec<u8>) {
                let items: fn(&Self) -> Vec<_> = $items;
                let items = items(self);
                items.len().put(out);
                items.iter().for_each(|item| item.put(out));
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                (0..u64::take(bytes)?).map(|_| Field::take(bytes)).collect::<Option<Vec<_>>>().map($collect)
            }
        }
    )*};
}

sequences! {
    [] Vec<u64>: Vec::clone, std::convert::identity;
    [] String: |it| it.chars().collect(), |chars: Vec<char>| String::from_iter(chars);
    [T: Field + Clone] Option<T>: |it| it.as_slice().into(), |mut items| items.pop();
    [T: Field + Clone] BTreeMap<String, T>: |it| it.clone().into_iter().collect(), BTreeMap::from_iter;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::model::meters::{LONGEST_METER_NAME, MOST_METERS};

    fn heartbeat(status: TaskStatus, counters: impl Iterator<Item = String>) -> Message {
        let (counters, gauges) = (counters.zip(5..).collect(), [("füllung".into(), 0.25)].into());
        let metrics = TaskMetrics { skipped: 2, queue_fill: 0.5, counters, gauges, ..TaskMetrics::default() };
        let overload = Some(Duration::from_micros(9));
        Message::Heartbeat(TaskId(7), Heartbeat { status, overload, metrics, ..Heartbeat::default() })
    }

    #[test]
    fn a_message_survives_its_encoding_and_is_refused_if_cut_short_or_lengthened() {
        let mut samples = vec![
            Message::Verdicts(TaskId(1), Verdicts { acked: vec![2, 3], failed: vec![4] }),
            Message::Farewell(Farewell { worker: 1, failure: Some((2, "größer".into())) }),
            Message::Settled(TaskId(1), 2..3),
            Message::Attempt(Attempt { number: 1, run: 2, stamp: 3, checkpoint: None }),
        ];
        samples.extend(
            PHASES.map(|phase| Message::Orders(Orders { phase, switches: 3, has_untracked: true, unmended: Some(1) })),
        );
        samples.extend(STATUSES.map(|status| heartbeat(status, ["a".into(), "bc".into()].into_iter())));
        for message in samples {
            let bytes = message.to_wire(6).into_payload();
            assert_eq!(Message::from_wire(&bytes), Some((6, message)));
            assert!((0..bytes.len()).all(|len| Message::from_wire(&bytes[..len]).is_none()));
            assert_eq!(Message::from_wire(&[&bytes[..], &[0]].concat()), None);
        }
    }

    #[test]
    fn the_longest_messages_fit_the_control_lane() {
        let failure = Message::Farewell(Farewell::failed(0, 0, &"x".repeat(1 << 20)));
        let verdicts = Message::Verdicts(TaskId(0), Verdicts { acked: vec![0; Verdicts::MOST], failed: vec![] });
        let names = (0..MOST_METERS).map(|number| format!("{number:LONGEST_METER_NAME$}"));
        for message in [failure, verdicts, heartbeat(TaskStatus::Running, names)] {
            assert!(message.to_wire(1).payload().len() <= TaskMessage::MAX_CONTROL_SIZE);
        }
    }
}
