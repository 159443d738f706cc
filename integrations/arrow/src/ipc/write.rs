//! Arrays to a message that shares their buffers.

use super::message::{Message, padded};
use super::metadata::{Header, Layout, Writer};
use crate::arrays::trim::{self, Trim};
use arrow_array::cast::AsArray;
use arrow_array::types::{ByteArrayType, ByteViewType, RunEndIndexType};
use arrow_array::{
    AnyDictionaryArray, Array, ArrayRef, GenericByteArray, GenericByteViewArray, GenericListViewArray, OffsetSizeTrait,
    PrimitiveArray, RunArray, downcast_primitive_array, downcast_run_array,
};
use arrow_buffer::{Buffer, OffsetBuffer};
use arrow_ipc::FieldNode;
use arrow_schema::{ArrowError, DataType};

/// Sees to it that the receiver has an array's dictionary. Returns new keys if the array's own do not refer to that.
pub type OnDictionary<'a> = dyn FnMut(&dyn AnyDictionaryArray) -> Result<Option<ArrayRef>, ArrowError> + 'a;

/// The arrays of one message.
pub struct Body {
    trim: Trim,
    layout: Layout,
    /// Those that are not empty.
    buffers: Vec<Buffer>,
    /// The values of each array, and the bytes that views point at.
    described: usize,
}

impl Body {
    pub fn new(columns: &[ArrayRef], trim: Trim, on_dictionary: &mut OnDictionary<'_>) -> Result<Self, ArrowError> {
        let (nodes, places) = (Vec::with_capacity(columns.len()), Vec::with_capacity(3 * columns.len()));
        let layout = Layout { nodes, places, view_buffers: Vec::new(), size: 0 };
        let mut body = Self { trim, layout, buffers: Vec::with_capacity(2 * columns.len()), described: 0 };
        columns.iter().try_for_each(|column| body.array(column, on_dictionary))?;
        Ok(body)
    }

    /// What a reader counts against `max_expansion`, if the dictionaries that the arrays use add `inherited`.
    pub fn expansion(&self, rows: usize, inherited: usize) -> usize {
        self.described.saturating_add(rows).saturating_add(inherited).saturating_sub(self.layout.size.saturating_mul(8))
    }

    /// A record batch, or with an id the values of that dictionary.
    pub fn finish(self, writer: &mut Writer, rows: usize, dictionary: Option<usize>) -> Message {
        Message::new(writer, Header::Arrays { rows, dictionary, layout: &self.layout }, self.buffers)
    }

    fn array(&mut self, array: &dyn Array, on_dictionary: &mut OnDictionary<'_>) -> Result<(), ArrowError> {
        if let Some(dictionary) = array.as_any_dictionary_opt() {
            let keys = on_dictionary(dictionary)?;
            return self.array(keys.as_deref().unwrap_or(dictionary.keys()), on_dictionary);
        }
        self.node(array);
        downcast_primitive_array! {
            array => self.buffer(array.values().inner().clone()),
            DataType::Null => {},
            DataType::Boolean => self.buffer(array.as_boolean().values().sliced()),
            DataType::FixedSizeBinary(_) => self.buffer(array.as_fixed_size_binary().values().clone()),
            DataType::Utf8 => self.bytes(array.as_string::<i32>()),
            DataType::LargeUtf8 => self.bytes(array.as_string::<i64>()),
            DataType::Binary => self.bytes(array.as_binary::<i32>()),
            DataType::LargeBinary => self.bytes(array.as_binary::<i64>()),
            DataType::Utf8View => self.views(array.as_string_view()),
            DataType::BinaryView => self.views(array.as_binary_view()),
            _ => {
                for child in self.parent(array)? {
                    self.array(&child, on_dictionary)?;
                }
            }
        }
        Ok(())
    }

    /// Adds a nested array's own buffers, and returns the parts of its children that it uses.
    fn parent(&mut self, array: &dyn Array) -> Result<Vec<ArrayRef>, ArrowError> {
        Ok(match array.data_type() {
            DataType::Struct(_) => array.as_struct().columns().to_vec(),
            DataType::FixedSizeList(..) => vec![array.as_fixed_size_list().values().clone()],
            DataType::List(_) => self.list(array.as_list::<i32>().offsets(), array.as_list::<i32>().values()),
            DataType::LargeList(_) => self.list(array.as_list::<i64>().offsets(), array.as_list::<i64>().values()),
            DataType::Map(..) => self.list(array.as_map().offsets(), array.as_map().entries()),
            DataType::ListView(_) => self.list_view(array.as_list_view::<i32>())?,
            DataType::LargeListView(_) => self.list_view(array.as_list_view::<i64>())?,
            DataType::Union(fields, _) => {
                let union = trim::union(array.as_union(), self.trim)?;
                self.buffer(union.type_ids().inner().clone());
                union.offsets().into_iter().for_each(|offsets| self.buffer(offsets.inner().clone()));
                fields.iter().map(|(id, _)| union.child(id).clone()).collect()
            }
            _ => downcast_run_array! {
                array => runs(array),
                other => return Err(ArrowError::NotYetImplemented(format!("sending an array of {other}"))),
            },
        })
    }

    fn node(&mut self, array: &dyn Array) {
        let nulls = if array.data_type().is_null() { array.len() } else { array.null_count() };
        self.layout.nodes.push(FieldNode::new(array.len() as i64, nulls as i64));
        self.described = self.described.saturating_add(array.len());
        if has_validity(array.data_type()) {
            match array.nulls() {
                Some(validity) if nulls > 0 => self.buffer(validity.inner().sliced()),
                _ => self.layout.places.push(arrow_ipc::Buffer::new(self.layout.size as i64, 0)),
            }
        }
    }

    fn buffer(&mut self, buffer: Buffer) {
        self.layout.places.push(arrow_ipc::Buffer::new(self.layout.size as i64, buffer.len() as i64));
        self.layout.size += padded(buffer.len());
        if !buffer.is_empty() {
            self.buffers.push(buffer);
        }
    }

    /// Adds offsets that start at zero, and returns the start and the length of the values that they span.
    fn offsets<O: OffsetSizeTrait>(&mut self, offsets: &OffsetBuffer<O>) -> (usize, usize) {
        let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
        self.buffer(match first.as_usize() {
            0 => offsets.inner().inner().clone(),
            _ => Buffer::from_vec(offsets.iter().map(|&offset| offset - first).collect::<Vec<_>>()),
        });
        (first.as_usize(), (last - first).as_usize())
    }

    fn bytes<T: ByteArrayType>(&mut self, array: &GenericByteArray<T>) {
        let (start, len) = self.offsets(array.offsets());
        self.buffer(array.values().slice_with_length(start, len));
    }

    fn views<T: ByteViewType>(&mut self, array: &GenericByteViewArray<T>) {
        let (views, data, text_len) = trim::views(array, self.trim);
        self.described = self.described.saturating_add(text_len);
        self.buffer(views.into_inner());
        self.layout.view_buffers.push(data.len() as i64);
        data.iter().for_each(|buffer| self.buffer(buffer.clone()));
    }

    fn list<O: OffsetSizeTrait>(&mut self, offsets: &OffsetBuffer<O>, items: &dyn Array) -> Vec<ArrayRef> {
        let (start, len) = self.offsets(offsets);
        vec![items.slice(start, len)]
    }

    fn list_view<O: OffsetSizeTrait>(&mut self, array: &GenericListViewArray<O>) -> Result<Vec<ArrayRef>, ArrowError> {
        let (offsets, sizes, items) = trim::list_view(array, self.trim)?;
        self.buffer(offsets.into_inner());
        self.buffer(sizes.into_inner());
        Ok(vec![items])
    }
}

pub fn has_validity(data_type: &DataType) -> bool {
    !matches!(data_type, DataType::Null | DataType::Union(..) | DataType::RunEndEncoded(..))
}

fn runs<R: RunEndIndexType>(array: &RunArray<R>) -> Vec<ArrayRef> {
    let runs = array.run_ends();
    let ends = match runs.offset() == 0 && runs.max_value() == runs.len() {
        true => PrimitiveArray::<R>::new(runs.inner().clone(), None),
        false => PrimitiveArray::from_iter_values(runs.sliced_values()),
    };
    vec![std::sync::Arc::new(ends), array.values_slice()]
}
