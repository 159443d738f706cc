//! What one channel has announced: a schema, and its dictionaries by id.

use super::message;
use super::read::{Dictionary, Reader};
use super::schema::{self, count_dictionaries};
use crate::ALIGNMENT;
use crate::error::Problem;
use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_buffer::Buffer;
use arrow_ipc::{Message, MessageHeader};
use arrow_schema::{DataType, SchemaRef};
use std::sync::Arc;

/// A smaller message shares its memory with the others of its delivery.
const SMALLEST_ALONE: usize = 16 * 1024;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub schema: Option<SchemaRef>,
    pub limits: Limits,
}

/// What a receiver refuses beyond, and a sender therefore keeps within.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_schema_bytes: usize,
    pub max_dictionary_bytes: usize,
    pub max_expansion: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_schema_bytes: 4 << 20, max_dictionary_bytes: 128 << 20, max_expansion: 1 << 28 }
    }
}

#[derive(Clone, Debug)]
pub struct Decoded {
    pub batch: RecordBatch,
    pub is_in_place: bool,
}

#[derive(Clone, Debug, Default)]
pub enum State {
    #[default]
    AwaitingSchema,
    Open(Stream),
    /// Later messages may depend on the one that failed, so none is read.
    Failed,
}

impl State {
    pub fn is_sound(&self) -> bool {
        !matches!(self, Self::Failed)
    }

    pub fn check(&self) -> Result<(), Problem> {
        if self.is_sound() { Ok(()) } else { Err(Problem::invalid("an earlier message was invalid")) }
    }

    pub fn read(&mut self, payload: Buffer, settings: &Settings) -> Result<Option<Decoded>, Problem> {
        self.read_unguarded(&payload, settings).inspect_err(|_| *self = Self::Failed)
    }

    /// The messages that bring a new state to this one.
    pub fn messages(&self) -> Vec<Buffer> {
        fn add(dictionary: &Dictionary, messages: &mut Vec<Buffer>) {
            dictionary.inner.iter().for_each(|inner| add(inner, messages));
            messages.push(dictionary.message.clone());
        }
        let Self::Open(stream) = self else { return Vec::new() };
        let mut messages = vec![stream.message.clone()];
        // An outer dictionary brings the inner ones that it was built on, and those may have been replaced since.
        stream.dictionaries.iter().rev().flatten().for_each(|dictionary| add(dictionary, &mut messages));
        messages
    }

    fn read_unguarded(&mut self, payload: &Buffer, settings: &Settings) -> Result<Option<Decoded>, Problem> {
        self.check()?;
        let (metadata, body) = message::parse(payload)?;
        match (metadata.header_type(), &mut *self) {
            (MessageHeader::Schema, _) => *self = Self::Open(Stream::new(payload, metadata, settings)?),
            (MessageHeader::DictionaryBatch, Self::Open(stream)) => {
                stream.read_dictionary(payload, metadata, body.len(), settings)?;
            }
            (_, Self::Open(stream)) => return stream.read_batch(metadata, &body, settings).map(Some),
            _ => return Err(Problem::invalid("the first message is not a schema")),
        }
        Ok(None)
    }
}

#[derive(Clone, Debug)]
pub struct Stream {
    schema: SchemaRef,
    /// The one that announced the schema.
    message: Buffer,
    dictionary_types: Vec<DataType>,
    dictionaries: Vec<Option<Arc<Dictionary>>>,
    dictionary_bytes: usize,
}

impl Stream {
    fn new(payload: &Buffer, metadata: Message<'_>, settings: &Settings) -> Result<Self, Problem> {
        check_limit("max_schema_bytes", payload.len(), settings.limits.max_schema_bytes)?;
        let sent = Arc::new(schema::decode(metadata)?);
        let schema = match &settings.schema {
            Some(expected) if expected.fields() != sent.fields() || schema::lacks_order(&sent, expected) => {
                return Err(Problem::UnexpectedSchema(sent));
            }
            expected => expected.clone().unwrap_or(sent),
        };
        let dictionary_types = schema::dictionary_types(&schema);
        let dictionaries = vec![None; dictionary_types.len()];
        Ok(Self { schema, message: to_keep(payload), dictionary_types, dictionaries, dictionary_bytes: 0 })
    }

    fn read_batch(&self, metadata: Message<'_>, body: &Buffer, settings: &Settings) -> Result<Decoded, Problem> {
        let batch = metadata.header_as_record_batch();
        let mut reader = Reader::new(batch, body, &self.dictionaries, 0, settings.limits.max_expansion)?;
        let mut columns = Vec::with_capacity(self.schema.fields().len());
        for field in self.schema.fields() {
            columns.push(reader.array(field.data_type())?);
        }
        reader.finish()?;
        let options = RecordBatchOptions::new().with_row_count(Some(reader.rows));
        let batch = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?;
        Ok(Decoded { batch, is_in_place: reader.copied == 0 })
    }

    fn read_dictionary(
        &mut self,
        payload: &Buffer,
        metadata: Message<'_>,
        body_len: usize,
        settings: &Settings,
    ) -> Result<(), Problem> {
        let header = metadata.header_as_dictionary_batch().filter(|header| !header.isDelta());
        let header = header.ok_or_else(|| Problem::invalid("a dictionary has to be sent whole, not as a delta"))?;
        let id = usize::try_from(header.id()).ok().filter(|&id| id < self.dictionaries.len());
        let id = id.ok_or_else(|| Problem::invalid(format!("the schema has no dictionary {}", header.id())))?;
        check_limit("max_dictionary_bytes", payload.len(), settings.limits.max_dictionary_bytes)?;

        let message = to_keep(payload);
        let (body, data_type) = (message.slice(message.len() - body_len), &self.dictionary_types[id]);
        let first_id = id - count_dictionaries(data_type);
        let reader = Reader::new(header.data(), &body, &self.dictionaries, first_id, settings.limits.max_expansion)?;
        let dictionary = reader.into_dictionary(data_type, message)?;

        self.dictionary_bytes += dictionary.size;
        self.dictionary_bytes -= self.dictionaries[id].replace(dictionary.into()).map_or(0, |replaced| replaced.size);
        check_limit("max_dictionary_bytes", self.dictionary_bytes, settings.limits.max_dictionary_bytes)
    }
}

/// The message in aligned memory that keeps no other alive.
fn to_keep(payload: &Buffer) -> Buffer {
    match payload.len() >= SMALLEST_ALONE && payload.as_ptr().addr().is_multiple_of(ALIGNMENT) {
        true => payload.clone(),
        false => Buffer::from_slice_ref(payload.as_slice()),
    }
}

fn check_limit(setting: &'static str, amount: usize, limit: usize) -> Result<(), Problem> {
    if amount > limit { Err(Problem::AboveLimit { setting, limit }) } else { Ok(()) }
}
