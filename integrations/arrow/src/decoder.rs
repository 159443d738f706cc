//! Turns the messages of many channels into record batches.

use crate::encoder::preamble;
use crate::error::{DecodeError, Problem};
use crate::ipc::message;
use crate::ipc::read::{Dictionary, Reader};
use crate::ipc::schema::{self, count_dictionaries};
use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_buffer::Buffer;
use arrow_ipc::MessageHeader;
use arrow_schema::{ArrowError, DataType, SchemaRef};
use std::collections::HashMap;
use std::sync::Arc;
use taskwire::checkpoint::Input;
use taskwire::{Batch, Bytes, ChannelId, Messages, Peer, TaskId};

/// A smaller dictionary is copied, or it would keep the other messages of its delivery alive for as long as it lasts.
const SMALLEST_SHARED_DICTIONARY: usize = 16 * 1024;

/// Decodes and validates the messages of any number of channels, and keeps each one's schema and dictionaries.
///
/// A [`BatchReceiver`](crate::BatchReceiver) has one inside. Use it directly behind an
/// [`Aligner`](taskwire::checkpoint::Aligner) or a [`Selector`](taskwire::Selector).
///
/// ```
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
#[derive(Clone, Debug)]
pub struct Decoder {
    settings: Settings,
    channels: HashMap<ChannelId, (Input, State)>,
    /// What an input's next channel starts with.
    restored: HashMap<Input, State>,
}

#[derive(Clone, Debug)]
struct Settings {
    schema: Option<SchemaRef>,
    max_dictionary_bytes: usize,
    max_expansion: usize,
}

impl Default for Decoder {
    fn default() -> Self {
        let settings = Settings { schema: None, max_dictionary_bytes: 128 << 20, max_expansion: 1 << 28 };
        Self { settings, channels: HashMap::new(), restored: HashMap::new() }
    }
}

impl Decoder {
    /// A decoder that takes any schema, with the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses a schema with other fields than these, so that code can rely on its columns. Every batch then has this
    /// very schema, with its metadata.
    #[must_use]
    pub fn expect_schema(mut self, schema: SchemaRef) -> Self {
        self.settings.schema = Some(schema);
        self
    }

    /// The most that one channel's dictionaries may add up to. The default is 128 MiB.
    #[must_use]
    pub fn max_dictionary_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_dictionary_bytes = bytes;
        self
    }

    /// How much a message may describe beyond one value for each of its bits. The default is 2²⁸.
    ///
    /// Its rows count, and the values of each array, and the bytes that each view points at. Only runs, arrays of nulls
    /// and views that share their text get that far. Validating them takes time and memory in proportion.
    #[must_use]
    pub fn max_expansion(mut self, values: usize) -> Self {
        self.settings.max_expansion = values;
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
    pub fn save(&self) -> Result<Vec<(Input, Bytes)>, ArrowError> {
        let mut saved = Vec::new();
        for (input, state) in self.channels.values().map(|(input, state)| (input, state)).chain(&self.restored) {
            let State::Open(stream) = state else { continue };
            let values = stream.dictionaries.iter().map(|slot| Some(slot.as_ref()?.values.clone()));
            let messages = preamble(&stream.schema, &values.collect::<Vec<_>>())?;
            saved.extend(messages.iter().map(|message| (*input, message.to_bytes())));
        }
        Ok(saved)
    }

    /// Decodes a stored message: first those from [`save`](Self::save), and then the checkpoint's in-flight ones. The
    /// input's next channel goes on from the last of them.
    pub fn replay(&mut self, input: Input, payload: Bytes) -> Result<Option<RecordBatch>, DecodeError> {
        let decoded = self.restored.entry(input).or_default().read(payload, &self.settings);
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
            match state.read(messages.next()?.into_payload(), &self.settings) {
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

#[derive(Clone, Debug)]
struct Decoded {
    batch: RecordBatch,
    is_in_place: bool,
}

#[derive(Clone, Debug, Default)]
enum State {
    #[default]
    AwaitingSchema,
    Open(Stream),
    /// Later messages may depend on the one that failed, so none is read.
    Failed,
}

impl State {
    fn is_sound(&self) -> bool {
        !matches!(self, Self::Failed)
    }

    fn read(&mut self, payload: Bytes, settings: &Settings) -> Result<Option<Decoded>, Problem> {
        self.read_unguarded(&payload.into(), settings).inspect_err(|_| *self = Self::Failed)
    }

    fn read_unguarded(&mut self, payload: &Buffer, settings: &Settings) -> Result<Option<Decoded>, Problem> {
        let (metadata, body) = message::parse(payload)?;
        match (metadata.header_type(), &mut *self) {
            (_, Self::Failed) => return Err(Problem::invalid("an earlier message was invalid")),
            (MessageHeader::Schema, _) => *self = Self::Open(Stream::new(metadata, settings)?),
            (_, Self::AwaitingSchema) => return Err(Problem::invalid("the first message is not a schema")),
            (MessageHeader::DictionaryBatch, Self::Open(stream)) => stream.read_dictionary(metadata, body, settings)?,
            (_, Self::Open(stream)) => return stream.read_batch(metadata, &body, settings).map(Some),
        }
        Ok(None)
    }
}

/// A schema, and its dictionaries by id.
#[derive(Clone, Debug)]
struct Stream {
    schema: SchemaRef,
    dictionary_types: Vec<DataType>,
    dictionaries: Vec<Option<Dictionary>>,
    dictionary_bytes: usize,
}

impl Stream {
    fn new(metadata: arrow_ipc::Message<'_>, settings: &Settings) -> Result<Self, Problem> {
        let sent = Arc::new(schema::decode(metadata)?);
        let schema = match &settings.schema {
            Some(expected) if expected.fields() != sent.fields() => return Err(Problem::UnexpectedSchema(sent)),
            expected => expected.clone().unwrap_or(sent),
        };
        let dictionary_types = schema::dictionary_types(&schema);
        Ok(Self { schema, dictionaries: vec![None; dictionary_types.len()], dictionary_types, dictionary_bytes: 0 })
    }

    fn read_batch(
        &self,
        metadata: arrow_ipc::Message<'_>,
        body: &Buffer,
        settings: &Settings,
    ) -> Result<Decoded, Problem> {
        let batch = metadata.header_as_record_batch();
        let mut reader = Reader::new(batch, body, &self.dictionaries, 0, settings.max_expansion)?;
        let mut columns = Vec::with_capacity(self.schema.fields().len());
        for field in self.schema.fields() {
            columns.push(reader.array(field.data_type())?);
        }
        reader.finish()?;
        let options = RecordBatchOptions::new().with_row_count(Some(reader.rows));
        let batch = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?;
        Ok(Decoded { batch, is_in_place: !reader.has_copied })
    }

    fn read_dictionary(
        &mut self,
        metadata: arrow_ipc::Message<'_>,
        body: Buffer,
        settings: &Settings,
    ) -> Result<(), Problem> {
        let header = metadata.header_as_dictionary_batch().filter(|header| !header.isDelta());
        let header = header.ok_or_else(|| Problem::invalid("a dictionary has to be sent whole, not as a delta"))?;
        let id = usize::try_from(header.id()).ok().filter(|&id| id < self.dictionaries.len());
        let id = id.ok_or_else(|| Problem::invalid(format!("the schema has no dictionary {}", header.id())))?;
        // The metadata counts too: it is kept alive with the body, and describes arrays that take memory of their own.
        let message_size = body.ptr_offset() + body.len();
        let body = if body.len() < SMALLEST_SHARED_DICTIONARY { Buffer::from_slice_ref(&body[..]) } else { body };

        let data_type = &self.dictionary_types[id];
        let first_id = id - count_dictionaries(data_type);
        let mut reader = Reader::new(header.data(), &body, &self.dictionaries, first_id, settings.max_expansion)?;
        let values = reader.array(data_type)?;
        reader.finish()?;
        let size = message_size + reader.dictionary_size;

        let replaced = self.dictionaries[id].replace(Dictionary { values, size });
        self.dictionary_bytes = self.dictionary_bytes - replaced.map_or(0, |replaced| replaced.size) + size;
        if self.dictionary_bytes > settings.max_dictionary_bytes {
            return Err(Problem::AboveLimit { setting: "max_dictionary_bytes", limit: settings.max_dictionary_bytes });
        }
        Ok(())
    }
}
