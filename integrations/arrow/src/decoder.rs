//! Turns the messages of many channels into record batches.

use crate::error::DecodeError;
use crate::ipc::message;
use crate::ipc::stream::{Decoded, Settings, State};
use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use std::collections::{BTreeMap, HashMap};
use taskwire::checkpoint::Input;
use taskwire::{Batch, Bytes, ChannelId, Messages, Peer, TaskId};

/// Decodes and validates the messages of any number of channels, and keeps each one's schema and dictionaries.
///
/// A [`BatchReceiver`](crate::BatchReceiver) has one inside. Use it directly behind an
/// [`Aligner`](taskwire::checkpoint::Aligner) or a [`Selector`](taskwire::Selector).
///
/// A sender keeps within the default limits. If you change one, tell the sender with
/// [`limits_of`](crate::BatchSender::limits_of).
///
/// ```
/// # use taskwire_arrow::{arrow_array, arrow_schema};
/// use arrow_array::record_batch;
/// use taskwire::checkpoint::{Aligner, AlignerConfig, Event};
/// use taskwire::{Context, QueueConfig, TaskId};
/// use taskwire_arrow::{ALIGNMENT, BatchSender, Decoder};
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let mut aligner = Aligner::new(AlignerConfig::new());
/// aligner.add_queue(&server.register_queue_with(TaskId(7), QueueConfig::new().align(ALIGNMENT))?, [TaskId(1)]);
///
/// let mut output = BatchSender::new(server.local_client().channel(TaskId(1), TaskId(7))?);
/// output.send(&record_batch!(("price", Int64, [3, 4]))?)?;
/// output.finish()?;
///
/// let (mut decoder, mut count) = (Decoder::new(), 0);
/// loop {
///     match aligner.recv()? {
///         Event::Batch(messages) => {
///             for rows in decoder.decode(messages) {
///                 count += rows?.batch().num_rows();
///             }
///         }
///         Event::End(end) => decoder.forget(end.channel()),
///         Event::Lost(lost) => return Err(lost.reason().clone().into()),
///         Event::Finished => break,
///         _ => {}
///     }
/// }
/// assert_eq!(count, 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Decoder {
    pub(crate) settings: Settings,
    channels: HashMap<ChannelId, (Input, State)>,
    /// What an input's next channel starts with.
    restored: HashMap<Input, State>,
}

impl Decoder {
    /// A decoder that takes any schema, with the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses a schema with other fields than these, so that code can rely on its columns. Every batch then has this
    /// very schema, with its metadata. A dictionary that is ordered here has to be sent as ordered.
    #[must_use]
    pub fn expect_schema(mut self, schema: SchemaRef) -> Self {
        self.settings.schema = Some(schema);
        self
    }

    /// The largest message that may announce a schema. The default is 4 MiB, which holds some 50,000 plain fields.
    #[must_use]
    pub fn max_schema_bytes(mut self, bytes: usize) -> Self {
        self.settings.limits.max_schema_bytes = bytes;
        self
    }

    /// The most that one channel's dictionaries may add up to. The default is 128 MiB.
    #[must_use]
    pub fn max_dictionary_bytes(mut self, bytes: usize) -> Self {
        self.settings.limits.max_dictionary_bytes = bytes;
        self
    }

    /// How much a message may describe beyond one value for each of its bits. The default is 2²⁸.
    ///
    /// Its rows count, the values of each array, the bytes that views point at, and the excess of each dictionary
    /// that it uses. Only runs, arrays of nulls and views that share their text get that far. Validating them takes
    /// time and memory in proportion.
    #[must_use]
    pub fn max_expansion(mut self, values: usize) -> Self {
        self.settings.limits.max_expansion = values;
        self
    }

    /// The record batches in `messages`. Pass each channel's deliveries in order, and take every item.
    ///
    /// An error is the last item that its channel ever yields: treat that channel as lost.
    pub fn decode(&mut self, messages: Batch) -> impl Iterator<Item = Result<Rows, DecodeError>> {
        let mut undecoded = Undecoded::new(messages);
        std::iter::from_fn(move || self.next(&mut undecoded))
    }

    /// Frees what is kept for a channel. Call it at the channel's `End` or `Lost`.
    pub fn forget(&mut self, channel: ChannelId) {
        self.channels.remove(&channel);
    }

    /// How many channels it keeps anything for.
    pub fn channels(&self) -> usize {
        self.channels.len() + self.restored.len()
    }

    /// Each input's schema and dictionaries, as messages for [`replay`](Self::replay).
    ///
    /// An unaligned checkpoint needs them to read its in-flight messages, so store them with the task's snapshot.
    /// Of an input's channels only the newest counts, since the others have nothing more in flight.
    pub fn save(&self) -> Vec<(Input, Bytes)> {
        let mut channels = Vec::from_iter(&self.channels);
        channels.sort_unstable_by_key(|&(channel, _)| channel);
        let mut newest = BTreeMap::new();
        newest.extend(channels.into_iter().map(|(_, (input, state))| (input, state)).chain(&self.restored));
        newest
            .into_iter()
            .flat_map(|(&input, state)| {
                state.messages().into_iter().map(move |message| (input, message::share(message)))
            })
            .collect()
    }

    /// Decodes a stored message: first those from [`save`](Self::save), and then the checkpoint's in-flight ones. The
    /// input's next channel goes on from the last of them.
    pub fn replay(&mut self, input: Input, payload: Bytes) -> Result<Option<RecordBatch>, DecodeError> {
        let decoded = self.restored.entry(input).or_default().read(payload.into(), &self.settings);
        Ok(decoded.map_err(|problem| DecodeError::new(input, None, problem))?.map(|decoded| decoded.batch))
    }

    pub(crate) fn has_failed(&self, channel: ChannelId) -> bool {
        matches!(self.channels.get(&channel), Some((_, State::Failed)))
    }

    pub(crate) fn next(&mut self, undecoded: &mut Undecoded) -> Option<Result<Rows, DecodeError>> {
        let Undecoded { input, channel, ref peer, ref mut messages } = *undecoded;
        let start = || (input, self.restored.remove(&input).filter(State::is_sound).unwrap_or_default());
        let (_, state) = self.channels.entry(channel).or_insert_with(start);
        while state.is_sound() {
            match state.read(messages.next()?.into_payload().into(), &self.settings) {
                Ok(None) => {}
                Ok(Some(decoded)) => return Some(Ok(Rows { decoded, input, channel, peer: peer.clone() })),
                Err(problem) => return Some(Err(DecodeError::new(input, Some((channel, peer.clone())), problem))),
            }
        }
        None
    }
}

/// What is left of a delivery.
#[derive(Debug)]
pub struct Undecoded {
    input: Input,
    channel: ChannelId,
    peer: Peer,
    messages: Messages,
}

impl Undecoded {
    pub fn new(batch: Batch) -> Self {
        let input = Input::new(batch.source(), batch.target());
        Self { input, channel: batch.channel(), peer: batch.peer().clone(), messages: batch.into_iter() }
    }

    pub fn is_empty(&self) -> bool {
        self.messages.len() == 0
    }
}

/// A record batch, and where it came from.
#[derive(Clone, Debug)]
pub struct Rows {
    decoded: Decoded,
    input: Input,
    channel: ChannelId,
    peer: Peer,
}

impl Rows {
    /// The batch. Each of its columns keeps the whole message alive.
    pub fn batch(&self) -> &RecordBatch {
        &self.decoded.batch
    }

    /// The batch, owned.
    pub fn into_batch(self) -> RecordBatch {
        self.decoded.batch
    }

    /// Whether its buffers lie where they were received. If not, some had to be copied because the queue does not
    /// [align](crate::ALIGNMENT) its payloads, or because the message is below 256 bytes.
    pub fn is_in_place(&self) -> bool {
        self.decoded.is_in_place
    }

    /// The task that sent it.
    pub fn source(&self) -> TaskId {
        self.input.source()
    }

    /// The task that it is for.
    pub fn target(&self) -> TaskId {
        self.input.target()
    }

    /// The channel that it came through.
    pub fn channel(&self) -> ChannelId {
        self.channel
    }

    /// The client that sent it.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }
}
