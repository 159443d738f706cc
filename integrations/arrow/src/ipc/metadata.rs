//! Writes and verifies the flatbuffer that describes a message.
//!
//! `arrow-ipc` takes types of the `flatbuffers` crate without exporting them, and moves to a new major version of it in
//! its own minor releases. A dependency on it would break with each of those, so its types are only ever inferred.

use crate::error::Problem;
use arrow_ipc::convert::IpcSchemaEncoder;
use arrow_ipc::writer::DictionaryTracker;
use arrow_ipc::{
    DictionaryBatch, DictionaryBatchArgs, FieldNode, Message, MessageArgs, MessageHeader, MetadataVersion, RecordBatch,
    RecordBatchArgs, root_as_message_with_opts,
};
use arrow_schema::Schema;

/// What a message holds.
pub enum Header<'a> {
    Schema(&'a Schema),
    /// A record batch, or with an id the values of that dictionary.
    Arrays {
        rows: usize,
        dictionary: Option<usize>,
        layout: &'a Layout,
    },
}

/// The arrays in a message's body, flattened in the format's order.
pub struct Layout {
    pub nodes: Vec<FieldNode>,
    pub places: Vec<arrow_ipc::Buffer>,
    /// How many data buffers each view array has.
    pub view_buffers: Vec<i64>,
    pub size: usize,
}

/// Keeps its memory from one message to the next.
pub struct Writer(Box<Write>);

type Write = dyn FnMut(Header<'_>, &mut Vec<u8>) + Send + Sync;

impl Writer {
    pub fn append(&mut self, header: Header<'_>, to: &mut Vec<u8>) {
        self.0(header, to);
    }
}

impl Default for Writer {
    fn default() -> Self {
        let mut builder = IpcSchemaEncoder::new().schema_to_fb(&Schema::empty());
        Self(Box::new(move |header, to| {
            builder.reset();
            let (header_type, header, body_len) = match header {
                Header::Schema(schema) => {
                    let mut ids = DictionaryTracker::new(false);
                    let mut encoder = IpcSchemaEncoder::new().with_dictionary_tracker(&mut ids);
                    (MessageHeader::Schema, encoder.schema_to_fb_offset(&mut builder, schema).as_union_value(), 0)
                }
                Header::Arrays { rows, dictionary, layout: Layout { nodes, places, view_buffers, size } } => {
                    let batch = RecordBatchArgs {
                        length: rows as i64,
                        nodes: Some(builder.create_vector(nodes)),
                        buffers: Some(builder.create_vector(places)),
                        variadicBufferCounts: (!view_buffers.is_empty()).then(|| builder.create_vector(view_buffers)),
                        compression: None,
                    };
                    let batch = RecordBatch::create(&mut builder, &batch);
                    match dictionary {
                        None => (MessageHeader::RecordBatch, batch.as_union_value(), *size),
                        Some(id) => {
                            let values = DictionaryBatchArgs { id: id as i64, data: Some(batch), isDelta: false };
                            let values = DictionaryBatch::create(&mut builder, &values);
                            (MessageHeader::DictionaryBatch, values.as_union_value(), *size)
                        }
                    }
                }
            };
            let message = MessageArgs {
                version: MetadataVersion::V5,
                header_type,
                header: Some(header),
                bodyLength: body_len as i64,
                custom_metadata: None,
            };
            let root = Message::create(&mut builder, &message);
            builder.finish(root, None);
            to.extend(builder.finished_data());
        }))
    }
}

pub fn verify(metadata: &[u8]) -> Result<Message<'_>, Problem> {
    fn options_of<O: Default, R>(_: impl Fn(&O, &'static [u8]) -> R) -> O {
        O::default()
    }
    let mut options = options_of(root_as_message_with_opts);
    // A flatbuffer can point at one table many times, and so describe a schema far larger than itself.
    (options.max_apparent_size, options.max_tables) = (metadata.len().saturating_mul(8), usize::MAX);
    let message = root_as_message_with_opts(&options, metadata)
        .map_err(|error| Problem::invalid(format!("bad metadata: {:?}", error.to_string().trim_end())))?;
    match message.version() {
        MetadataVersion::V5 => Ok(message),
        other => Err(Problem::invalid(format!("the metadata has version {other:?}, not V5"))),
    }
}
