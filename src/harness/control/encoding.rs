//! A control message's payload is a row of 64-bit words, of which the first is the kind.

use super::{Attempt, Farewell, Heartbeat, Message, Orders, Phase, Presence, Standing, Verdicts, Wait};
use crate::harness::model::report::{TaskMetrics, TaskStatus};
use crate::{TaskId, TaskMessage};
use std::time::Duration;

/// Stands for a worker, or the master, where a control message needs a task.
const NO_TASK: TaskId = TaskId(u32::MAX);
/// The source of a greeting, whose target is its count. A released worker looks at neither.
const GREETER: TaskId = TaskId(u32::MAX - 1);

const VERDICTS: u64 = 1;
const HEARTBEAT: u64 = 2;
const STANDING: u64 = 3;
const ORDERS: u64 = 4;
const WAIT: u64 = 5;
const DRAINED: u64 = 6;
const FAILED: u64 = 7;
// No released worker knows these.
const SETTLED: u64 = 8;
const BATCH_SIZE: u64 = 9;
const PRESENCE: u64 = 10;
const ATTEMPT: u64 = 11;
const CHECKPOINT: u64 = 12;
/// The attempt's number and another message follow.
const IN_ATTEMPT: u64 = 13;

/// In characters, so that any failure fits in a control message.
const LONGEST_FAILURE: usize = 4096;
const PHASES: [Phase; 4] = [Phase::Starting, Phase::Running, Phase::Stopping, Phase::Draining];
const STATUSES: [TaskStatus; 7] = {
    use TaskStatus::*;
    [Starting, Running, Inactive, Exhausted, Finished, Stopped, Failed]
};

impl Message {
    pub fn to_wire(&self, attempt: u64) -> TaskMessage {
        let mut payload = self.encode();
        if attempt > 0 && self.is_of_one_attempt() {
            payload.splice(..0, [IN_ATTEMPT, attempt].into_iter().flat_map(u64::to_le_bytes));
        }
        let task = self.task().unwrap_or(NO_TASK);
        match self {
            Self::Greeting { losses } => TaskMessage::control(GREETER, TaskId(*losses), payload),
            Self::Heartbeat(..) => TaskMessage::control(task, NO_TASK, payload),
            _ => TaskMessage::control(NO_TASK, task, payload),
        }
    }

    /// The message, and the attempt that it was sent in.
    pub fn from_wire(message: &TaskMessage) -> Option<(Self, u64)> {
        if message.source() == GREETER {
            return Some((Self::Greeting { losses: message.target().0 }, 0));
        }
        let Some(rest) = message.payload().strip_prefix(&IN_ATTEMPT.to_le_bytes()) else {
            return Some((Self::decode(message.payload())?, 0));
        };
        let (attempt, rest) = rest.split_first_chunk()?;
        Some((Self::decode(rest)?, u64::from_le_bytes(*attempt)))
    }

    fn encode(&self) -> Vec<u8> {
        let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let words = match self {
            Self::Verdicts(spout, Verdicts { acked, failed }) => {
                [&[VERDICTS, spout.0.into(), acked.len() as u64], &acked[..], &failed[..]].concat()
            }
            Self::Heartbeat(task, beat) => {
                let (metrics, overload) = (&beat.metrics, beat.overload.map_or(0, |time| nanos(time).max(1)));
                let times =
                    [metrics.serialize_time, metrics.deserialize_time, metrics.execute_time, metrics.blocked_time];
                [
                    &[HEARTBEAT, task.0.into(), beat.status as u64, beat.is_stuck.into(), overload][..],
                    &[beat.confirmed_wait, nanos(beat.uptime), metrics.queue_fill.to_bits()],
                    &[metrics.emitted, metrics.executed, metrics.acked, metrics.failed],
                    &times.map(nanos),
                    &encode_extension(beat),
                ]
                .concat()
            }
            &Self::Standing(Standing { worker, workers, orders, reaches_all }) => {
                vec![STANDING, worker as u64, workers as u64, orders.phase as u64, orders.switches, reaches_all.into()]
            }
            Self::Orders(orders) => vec![ORDERS, orders.phase as u64, orders.switches],
            Self::Wait(spout, wait) => vec![WAIT, spout.0.into(), wait.serial, nanos(wait.per_tuple)],
            Self::Farewell(Farewell { worker, failure: None }) => vec![DRAINED, *worker as u64],
            Self::Farewell(Farewell { worker, failure: Some((origin, text)) }) => {
                let text = text.chars().take(LONGEST_FAILURE).map(u64::from);
                [FAILED, *worker as u64, *origin as u64].into_iter().chain(text).collect()
            }
            Self::Greeting { .. } => return Self::Orders(Orders::default()).encode(),
            Self::Settled(spout, serials) => vec![SETTLED, spout.0.into(), serials.start, serials.end],
            Self::BatchSize(bolt, size) => vec![BATCH_SIZE, bolt.0.into(), *size as u64],
            &Self::Presence(Presence { worker, run, losses, reaches_all, attempt, last_checkpoint }) => {
                vec![PRESENCE, worker as u64, run, losses.into(), reaches_all.into(), attempt, last_checkpoint]
            }
            &Self::Attempt(Attempt { number, run, checkpoint }) => {
                [ATTEMPT, number, run].into_iter().chain(checkpoint).collect()
            }
            Self::Checkpoint(id) => vec![CHECKPOINT, *id],
        };
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (words, []) = bytes.as_chunks() else { return None };
        let words: Vec<_> = words.iter().copied().map(u64::from_le_bytes).collect();
        let index = |word: u64| usize::try_from(word).ok();
        let task = |word: u64| word.try_into().ok().map(TaskId);
        let orders = |phase, switches| Some(Orders { phase: *PHASES.get(index(phase)?)?, switches });
        Some(match *words {
            [VERDICTS, spout, count, ref roots @ ..] => {
                let (acked, failed) = roots.split_at_checked(index(count)?)?;
                Self::Verdicts(task(spout)?, Verdicts { acked: acked.into(), failed: failed.into() })
            }
            [HEARTBEAT, from, status, is_stuck, overload, confirmed_wait, uptime, ref rest @ ..] => {
                let (metrics, extension) = rest.split_first_chunk()?;
                let mut beat = Heartbeat {
                    status: *STATUSES.get(index(status)?)?,
                    is_stuck: is_stuck != 0,
                    overload: (overload != 0).then(|| Duration::from_nanos(overload)),
                    confirmed_wait,
                    saved: 0,
                    uptime: Duration::from_nanos(uptime),
                    metrics: decode_metrics(*metrics),
                };
                decode_extension(extension, &mut beat)?;
                Self::Heartbeat(task(from)?, beat)
            }
            [STANDING, worker, workers, phase, switches, reaches_all] => Self::Standing(Standing {
                worker: index(worker)?,
                workers: index(workers)?,
                orders: orders(phase, switches)?,
                reaches_all: reaches_all != 0,
            }),
            [ORDERS, phase, switches] => Self::Orders(orders(phase, switches)?),
            [WAIT, spout, serial, nanos] => {
                Self::Wait(task(spout)?, Wait { serial, per_tuple: Duration::from_nanos(nanos) })
            }
            [DRAINED, worker] => Self::Farewell(Farewell { worker: index(worker)?, failure: None }),
            [FAILED, worker, origin, ref text @ ..] => {
                let text = decode_text(text)?;
                Self::Farewell(Farewell { worker: index(worker)?, failure: Some((index(origin)?, text)) })
            }
            [SETTLED, spout, start, end] => Self::Settled(task(spout)?, start..end),
            [BATCH_SIZE, bolt, size] => Self::BatchSize(task(bolt)?, index(size)?),
            [PRESENCE, worker, run, losses, reaches_all, attempt, last_checkpoint] => Self::Presence(Presence {
                worker: index(worker)?,
                run,
                losses: losses.try_into().ok()?,
                reaches_all: reaches_all != 0,
                attempt,
                last_checkpoint,
            }),
            [ATTEMPT, number, run] => Self::Attempt(Attempt { number, run, checkpoint: None }),
            [ATTEMPT, number, run, id] => Self::Attempt(Attempt { number, run, checkpoint: Some(id) }),
            [CHECKPOINT, id] => Self::Checkpoint(id),
            _ => return None,
        })
    }
}

fn decode_text(words: &[u64]) -> Option<String> {
    words.iter().map(|&word| char::from_u32(word.try_into().ok()?)).collect()
}

/// What a released heartbeat lacks: three numbers, the number of counters, and then the counters and the gauges, each
/// as its value, its name's length and its name. It is left out if it says nothing.
fn encode_extension(beat: &Heartbeat) -> Vec<u64> {
    let metrics = &beat.metrics;
    let mut words = vec![beat.saved, metrics.skipped, metrics.restarts, metrics.counters.len() as u64];
    let counters = metrics.counters.iter().map(|(name, &value)| (name, value));
    for (name, value) in counters.chain(metrics.gauges.iter().map(|(name, value)| (name, value.to_bits()))) {
        words.extend([value, name.chars().count() as u64].into_iter().chain(name.chars().map(u64::from)));
    }
    if words == [0; 4] { Vec::new() } else { words }
}

fn decode_extension(words: &[u64], beat: &mut Heartbeat) -> Option<()> {
    let Some((&[saved, skipped, restarts, counters], mut meters)) = words.split_first_chunk() else {
        return words.is_empty().then_some(());
    };
    let metrics = &mut beat.metrics;
    (beat.saved, metrics.skipped, metrics.restarts) = (saved, skipped, restarts);
    while let Some((&[value, len], rest)) = meters.split_first_chunk() {
        let name;
        (name, meters) = rest.split_at_checked(len.try_into().ok()?)?;
        if (metrics.counters.len() as u64) < counters {
            metrics.counters.insert(decode_text(name)?, value);
        } else {
            metrics.gauges.insert(decode_text(name)?, f64::from_bits(value));
        }
    }
    meters.is_empty().then_some(())
}

fn decode_metrics(words: [u64; 9]) -> TaskMetrics {
    let [queue_fill, emitted, executed, acked, failed, times @ ..] = words;
    let [serialize_time, deserialize_time, execute_time, blocked_time] = times.map(Duration::from_nanos);
    TaskMetrics {
        emitted,
        executed,
        acked,
        failed,
        queue_fill: f64::from_bits(queue_fill),
        serialize_time,
        deserialize_time,
        execute_time,
        blocked_time,
        ..TaskMetrics::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::model::meters::{LONGEST_METER_NAME, MOST_METERS};

    fn extended_heartbeat(counters: impl Iterator<Item = String>) -> Message {
        let (counters, gauges) = (counters.zip(5..).collect(), [("füllung".into(), 0.25)].into());
        let metrics = TaskMetrics { skipped: 2, restarts: 3, counters, gauges, ..TaskMetrics::default() };
        Message::Heartbeat(TaskId(7), Heartbeat { metrics, ..Heartbeat::default() })
    }

    fn later_samples() -> Vec<Message> {
        vec![
            extended_heartbeat(["a".into(), "bc".into()].into_iter()),
            Message::Heartbeat(TaskId(7), Heartbeat { saved: 9, ..Heartbeat::default() }),
            Message::Greeting { losses: 3 },
            Message::Settled(TaskId(1), 2..3),
            Message::BatchSize(TaskId(1), 16),
            Message::Presence(Presence {
                worker: 1,
                run: 2,
                losses: 3,
                reaches_all: true,
                attempt: 4,
                last_checkpoint: 5,
            }),
            Message::Attempt(Attempt { number: 1, run: 2, checkpoint: None }),
            Message::Attempt(Attempt { number: 1, run: 2, checkpoint: Some(3) }),
            Message::Checkpoint(4),
        ]
    }

    #[test]
    fn a_released_worker_is_sent_only_what_it_can_read() {
        let plain = Message::Heartbeat(TaskId(7), Heartbeat::default());
        assert_eq!(extended_heartbeat(["a".into()].into_iter()).for_released_worker(), Some(plain));
        assert_eq!(Message::Settled(TaskId(1), 2..3).for_released_worker(), None);
        let greeting = Message::Greeting { losses: 3 }.to_wire(0);
        assert_eq!(Message::decode(greeting.payload()), Some(Message::Orders(Orders::default())));
    }

    fn samples() -> Vec<Message> {
        let orders = Orders { phase: Phase::Stopping, switches: 3 };
        let metrics = decode_metrics([0.5f64.to_bits(), 1, 2, 3, 4, 5, 6, 7, 8]);
        let (overload, uptime) = (Some(Duration::from_micros(9)), Duration::from_secs(10));
        let beat = Heartbeat { is_stuck: true, overload, confirmed_wait: 11, uptime, metrics, ..Heartbeat::default() };
        let mut samples = vec![
            Message::Verdicts(TaskId(1), Verdicts { acked: vec![2, 3], failed: vec![4] }),
            Message::Standing(Standing { worker: 1, workers: 2, orders, reaches_all: true }),
            Message::Wait(TaskId(1), Wait { serial: 2, per_tuple: uptime }),
            Message::Farewell(Farewell { worker: 1, failure: None }),
            Message::Farewell(Farewell { worker: 1, failure: Some((2, "größer".into())) }),
        ];
        samples.extend(PHASES.map(|phase| Message::Orders(Orders { phase, ..orders })));
        samples.extend(STATUSES.map(|status| Message::Heartbeat(TaskId(7), Heartbeat { status, ..beat.clone() })));
        samples
    }

    #[test]
    fn the_encoding_is_the_one_that_released_workers_use() {
        assert_eq!(crc32fast::hash(&samples().iter().flat_map(Message::encode).collect::<Vec<_>>()), 3_796_627_517);
    }

    #[test]
    fn every_message_survives_its_encoding() {
        for message in [samples(), later_samples()].concat() {
            let attempt = if message.is_of_one_attempt() { 6 } else { 0 };
            assert_eq!(Message::from_wire(&message.to_wire(6)), Some((message.clone(), attempt)));
            assert_eq!(Message::from_wire(&message.to_wire(0)), Some((message, 0)));
        }
    }

    #[test]
    fn a_damaged_message_is_refused_or_decodes_to_no_more_than_its_size() {
        let mut rng = fastrand::Rng::with_seed(1);
        for mut bytes in [samples(), later_samples()].concat().iter().map(Message::encode).cycle().take(5000) {
            let at = rng.usize(..bytes.len());
            if rng.bool() {
                bytes[at] = rng.u8(..)
            } else {
                bytes.truncate(at)
            }
            assert!(Message::decode(&bytes).is_none_or(|message| message.encode().len() <= bytes.len()));
        }
    }

    #[test]
    fn the_longest_messages_fit_the_control_lane() {
        let failure = Message::Farewell(Farewell { worker: 0, failure: Some((0, "x".repeat(1 << 20))) });
        let verdicts = Message::Verdicts(TaskId(0), Verdicts { acked: vec![0; Verdicts::MOST], failed: vec![] });
        let beat = extended_heartbeat((0..MOST_METERS).map(|number| format!("{number:LONGEST_METER_NAME$}")));
        for message in [failure, verdicts, beat] {
            assert!(message.to_wire(1).payload().len() <= TaskMessage::MAX_CONTROL_SIZE);
        }
    }
}
