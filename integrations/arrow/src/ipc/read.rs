//! A message to arrays that share its memory. Nothing in it is trusted.

use super::schema::count_dictionaries;
use super::write::has_validity;
use crate::arrays::{assemble, child_fields, text_len};
use crate::error::Problem;
use arrow_array::types::{
    ArrowDictionaryKeyType, BinaryType, BinaryViewType, ByteArrayType, ByteViewType, LargeBinaryType, LargeUtf8Type,
    StringViewType, Utf8Type,
};
use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BooleanArray, DictionaryArray, FixedSizeBinaryArray, GenericByteArray,
    GenericByteViewArray, NullArray, OffsetSizeTrait, PrimitiveArray, UnionArray, downcast_integer, downcast_primitive,
};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow_ipc::FieldNode;
use arrow_schema::{DataType, UnionMode};
use std::sync::Arc;
use std::vec::IntoIter;

/// A dictionary that a channel has sent.
#[derive(Debug)]
pub struct Dictionary {
    values: ArrayRef,
    /// The message that it came in.
    pub message: Buffer,
    /// The dictionaries that its values refer to.
    pub inner: Vec<Arc<Self>>,
    /// The bytes that it keeps alive, those of the inner ones too.
    pub size: usize,
    /// The values that it describes beyond one for each bit.
    expansion: usize,
}

/// Takes a message's arrays in the format's order.
pub struct Reader<'a> {
    body: &'a Buffer,
    nodes: IntoIter<FieldNode>,
    places: IntoIter<arrow_ipc::Buffer>,
    view_buffers: IntoIter<i64>,
    /// Where the last buffer ended. Overlapping buffers would have the same bytes checked many times.
    position: usize,
    dictionaries: &'a [Option<Arc<Dictionary>>],
    next_id: usize,
    /// How many more values, and bytes behind views, the message may describe.
    allowance: usize,
    max_expansion: usize,
    pub rows: usize,
    /// The dictionaries that the arrays so far refer to.
    used: Vec<&'a Arc<Dictionary>>,
    /// The bytes that had to be copied to align them.
    pub copied: usize,
}

/// An array's length and validity.
struct Node {
    len: usize,
    nulls: Option<NullBuffer>,
}

impl<'a> Reader<'a> {
    /// `first_id` is that of the first dictionary in the arrays to come.
    pub fn new(
        batch: Option<arrow_ipc::RecordBatch<'a>>,
        body: &'a Buffer,
        dictionaries: &'a [Option<Arc<Dictionary>>],
        first_id: usize,
        max_expansion: usize,
    ) -> Result<Self, Problem> {
        let batch = batch.ok_or_else(|| missing("the batch"))?;
        if batch.compression().is_some() {
            return Err(Problem::invalid("the buffers are compressed; use taskwire's own compression"));
        }
        let nodes = batch.nodes().ok_or_else(|| missing("the list of arrays"))?;
        let places = batch.buffers().ok_or_else(|| missing("the list of buffers"))?;
        let mut reader = Self {
            body,
            nodes: Vec::from_iter(nodes.iter().copied()).into_iter(),
            places: Vec::from_iter(places.iter().copied()).into_iter(),
            view_buffers: Vec::from_iter(batch.variadicBufferCounts().into_iter().flatten()).into_iter(),
            position: 0,
            dictionaries,
            next_id: first_id,
            allowance: body.len().saturating_mul(8).saturating_add(max_expansion),
            max_expansion,
            rows: count(batch.length())?,
            used: Vec::new(),
            copied: 0,
        };
        reader.spend(reader.rows)?;
        Ok(reader)
    }

    /// Fails if the message has more than was taken.
    pub fn finish(&self) -> Result<(), Problem> {
        match self.nodes.len() + self.places.len() + self.view_buffers.len() {
            0 => Ok(()),
            _ => Err(Problem::invalid("the message has more arrays or buffers than its schema")),
        }
    }

    /// Takes the message's only array as a dictionary's values.
    pub fn into_dictionary(mut self, data_type: &DataType, message: Buffer) -> Result<Dictionary, Problem> {
        let values = self.array(data_type)?;
        self.finish()?;
        if values.len() != self.rows {
            return Err(Problem::invalid(format!("a dictionary has {} values, not {}", values.len(), self.rows)));
        }
        Ok(Dictionary {
            values,
            size: message.len() + self.copied + self.used.iter().map(|inner| inner.size).sum::<usize>(),
            expansion: self.max_expansion.saturating_sub(self.allowance),
            inner: self.used.into_iter().cloned().collect(),
            message,
        })
    }

    pub fn array(&mut self, data_type: &DataType) -> Result<ArrayRef, Problem> {
        let node = self.node(data_type)?;
        macro_rules! primitive {
            ($type:ty) => {
                Arc::new(self.primitive::<$type>(node)?.with_data_type(data_type.clone()))
            };
        }
        Ok(downcast_primitive! {
            data_type => (primitive),
            DataType::Null => Arc::new(NullArray::new(node.len)),
            DataType::Boolean => Arc::new(BooleanArray::new(self.bits(node.len)?, node.nulls)),
            DataType::FixedSizeBinary(width) => {
                let values = self.prefix(node.len.saturating_mul(*width as usize))?;
                Arc::new(FixedSizeBinaryArray::try_new_with_len(*width, values, node.nulls, node.len)?)
            },
            DataType::Utf8 => self.bytes::<Utf8Type>(node)?,
            DataType::LargeUtf8 => self.bytes::<LargeUtf8Type>(node)?,
            DataType::Binary => self.bytes::<BinaryType>(node)?,
            DataType::LargeBinary => self.bytes::<LargeBinaryType>(node)?,
            DataType::Utf8View => self.views::<StringViewType>(node)?,
            DataType::BinaryView => self.views::<BinaryViewType>(node)?,
            _ => self.parent(data_type, node)?,
        })
    }

    fn parent(&mut self, data_type: &DataType, node: Node) -> Result<ArrayRef, Problem> {
        macro_rules! dictionary {
            ($key:ty, $values:ident) => {
                self.dictionary::<$key>($values, node)
            };
        }
        let len = node.len;
        let buffers = match data_type {
            DataType::Dictionary(key, values) => {
                return downcast_integer! {
                    **key => (dictionary, values),
                    _ => Err(Problem::invalid("a dictionary's keys are not integers")),
                };
            }
            // Only a union's own constructor checks its ids and offsets.
            DataType::Union(fields, mode) => {
                let ids = self.values(len)?;
                let offsets = (*mode == UnionMode::Dense).then(|| self.values(len)).transpose()?;
                return Ok(Arc::new(UnionArray::try_new(fields.clone(), ids, offsets, self.children(data_type)?)?));
            }
            DataType::List(_) | DataType::Map(..) => vec![self.values::<i32>(len.saturating_add(1))?.into()],
            DataType::LargeList(_) => vec![self.values::<i64>(len.saturating_add(1))?.into()],
            DataType::ListView(_) => vec![self.values::<i32>(len)?.into(), self.values::<i32>(len)?.into()],
            DataType::LargeListView(_) => vec![self.values::<i64>(len)?.into(), self.values::<i64>(len)?.into()],
            DataType::FixedSizeList(..) | DataType::Struct(_) | DataType::RunEndEncoded(..) => Vec::new(),
            other => return Err(Problem::invalid(format!("cannot read an array of {other:?}"))),
        };
        let children = self.children(data_type)?;
        let per_row = match *data_type {
            DataType::FixedSizeList(_, size) => Some(size as usize),
            DataType::Struct(_) => Some(1),
            _ => None,
        };
        if per_row.is_some_and(|per_row| children.iter().any(|child| len.checked_mul(per_row) != Some(child.len()))) {
            return Err(Problem::invalid("a nested array does not have the length that its parent needs"));
        }
        Ok(assemble(data_type, len, node.nulls, buffers, &children)?)
    }

    fn children(&mut self, data_type: &DataType) -> Result<Vec<ArrayRef>, Problem> {
        child_fields(data_type).into_iter().map(|field| self.array(field.data_type())).collect()
    }

    fn primitive<T: ArrowPrimitiveType>(&mut self, node: Node) -> Result<PrimitiveArray<T>, Problem> {
        Ok(PrimitiveArray::try_new(self.values(node.len)?, node.nulls)?)
    }

    fn bytes<T: ByteArrayType>(&mut self, node: Node) -> Result<ArrayRef, Problem> {
        Ok(Arc::new(GenericByteArray::<T>::try_new(self.offsets(node.len)?, self.buffer()?, node.nulls)?))
    }

    fn views<T: ByteViewType>(&mut self, node: Node) -> Result<ArrayRef, Problem> {
        let views = self.values::<u128>(node.len)?;
        // Each view's text is checked, and many views can point at the same long text.
        self.spend(text_len(&views))?;
        let buffers = count(self.view_buffers.next().ok_or_else(|| missing("a count of data buffers"))?)?;
        let data = (0..buffers).map(|_| self.buffer()).collect::<Result<Vec<_>, _>>()?;
        Ok(Arc::new(GenericByteViewArray::<T>::try_new(views, data, node.nulls)?))
    }

    fn dictionary<K: ArrowDictionaryKeyType>(&mut self, values: &DataType, node: Node) -> Result<ArrayRef, Problem> {
        let id = self.next_id + count_dictionaries(values);
        self.next_id = id + 1;
        let dictionary = self.dictionaries.get(id).and_then(Option::as_ref);
        let dictionary = dictionary.ok_or_else(|| missing(&format!("dictionary {id}")))?;
        // Arrow's checks of a parent build a bitmap over the values again.
        self.spend(dictionary.expansion)?;
        self.used.push(dictionary);
        Ok(Arc::new(DictionaryArray::try_new(self.primitive::<K>(node)?, dictionary.values.clone())?))
    }

    fn node(&mut self, data_type: &DataType) -> Result<Node, Problem> {
        let node = self.nodes.next().ok_or_else(|| missing("an array"))?;
        let (len, null_count) = (count(node.length())?, count(node.null_count())?);
        // Nulls and runs can be any number for no bytes, and Arrow's checks build bitmaps of that length.
        self.spend(len)?;
        if !has_validity(data_type) {
            return Ok(Node { len, nulls: None });
        }
        if null_count == 0 {
            self.place()?;
            return Ok(Node { len, nulls: None });
        }
        let nulls = NullBuffer::new(self.bits(len)?);
        if nulls.null_count() != null_count {
            return Err(Problem::invalid(format!("an array has {} nulls, not {null_count}", nulls.null_count())));
        }
        Ok(Node { len, nulls: Some(nulls) })
    }

    fn offsets<O: OffsetSizeTrait>(&mut self, len: usize) -> Result<OffsetBuffer<O>, Problem> {
        let offsets = self.values::<O>(len.saturating_add(1))?;
        // With no early exit, this loop is vectorised.
        let ascend = offsets.iter().zip(&offsets[1..]).fold(true, |ascend, (start, end)| ascend & (start <= end));
        if !ascend || offsets[0] < O::usize_as(0) {
            return Err(Problem::invalid("an array's offsets are negative or descend"));
        }
        Ok(OffsetBuffer::new(offsets))
    }

    fn bits(&mut self, len: usize) -> Result<BooleanBuffer, Problem> {
        Ok(BooleanBuffer::new(self.prefix(len.div_ceil(8))?, 0, len))
    }

    fn values<T: ArrowNativeType>(&mut self, len: usize) -> Result<ScalarBuffer<T>, Problem> {
        let buffer = self.prefix(len.saturating_mul(size_of::<T>()))?;
        if buffer.as_ptr().cast::<T>().is_aligned() {
            return Ok(buffer.into());
        }
        self.copied += buffer.len();
        Ok(Buffer::from_slice_ref(buffer.as_slice()).into())
    }

    /// The first `size` bytes of the next buffer.
    fn prefix(&mut self, size: usize) -> Result<Buffer, Problem> {
        match self.place()? {
            (start, len) if size <= len => Ok(self.body.slice_with_length(start, size)),
            (_, len) => Err(Problem::invalid(format!("a buffer has {len} bytes, and its array needs {size}"))),
        }
    }

    fn buffer(&mut self) -> Result<Buffer, Problem> {
        self.place().map(|(start, len)| self.body.slice_with_length(start, len))
    }

    /// The next buffer's start and length.
    fn place(&mut self) -> Result<(usize, usize), Problem> {
        let place = self.places.next().ok_or_else(|| missing("a buffer"))?;
        let (start, len) = (count(place.offset())?, count(place.length())?);
        if start < self.position || start.saturating_add(len) > self.body.len() {
            return Err(Problem::invalid("a buffer overlaps another, or lies outside the message"));
        }
        self.position = start + len;
        Ok((start, len))
    }

    fn spend(&mut self, amount: usize) -> Result<(), Problem> {
        let left = self.allowance.checked_sub(amount);
        self.allowance = left.ok_or(Problem::AboveLimit { setting: "max_expansion", limit: self.max_expansion })?;
        Ok(())
    }
}

fn count(claimed: i64) -> Result<usize, Problem> {
    usize::try_from(claimed).map_err(|_| Problem::invalid(format!("{claimed} is not a length")))
}

fn missing(what: &str) -> Problem {
    Problem::invalid(format!("{what} is missing"))
}
