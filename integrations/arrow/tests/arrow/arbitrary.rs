//! Random schemas and batches. Every array is a slice of a longer one.

use arrow_array::types::{Int8Type, Int32Type, UInt16Type, UInt64Type};
use arrow_array::*;
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer, OffsetBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, FieldRef, IntervalUnit, Schema, SchemaRef, TimeUnit, UnionFields, UnionMode};
use fastrand::Rng;
use std::collections::HashMap;
use std::iter::repeat_with;
use std::sync::Arc;

pub struct Arbitrary {
    pub rng: Rng,
    /// The last dictionary of each type, which the next array often shares.
    dictionaries: HashMap<DataType, ArrayRef>,
}

impl Arbitrary {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), dictionaries: HashMap::new() }
    }

    pub fn schema(&mut self, columns: usize) -> SchemaRef {
        let fields: Vec<_> = repeat_with(|| self.field(3)).take(columns).collect();
        Arc::new(Schema::new_with_metadata(fields, HashMap::from([("origin".to_owned(), "test".to_owned())])))
    }

    pub fn batch(&mut self, schema: &SchemaRef, rows: usize) -> RecordBatch {
        let columns = schema.fields().iter().map(|field| self.column(field, rows)).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        RecordBatch::try_new_with_options(schema.clone(), columns, &options).unwrap()
    }

    /// A few batches of one schema, some of them empty.
    pub fn stream(&mut self, most_columns: usize, most_rows: usize) -> Vec<RecordBatch> {
        let columns = self.rng.usize(..=most_columns);
        let schema = self.schema(columns);
        let sizes: Vec<_> =
            (0..self.rng.usize(1..4)).map(|_| self.rng.usize(..=most_rows) * self.rng.usize(..5).min(1)).collect();
        sizes.into_iter().map(|rows| self.batch(&schema, rows)).collect()
    }

    fn field(&mut self, depth: u32) -> FieldRef {
        let data_type = self.data_type(depth);
        let has_hidden_nulls = matches!(
            data_type,
            DataType::Null | DataType::Union(..) | DataType::Dictionary(..) | DataType::RunEndEncoded(..)
        );
        Arc::new(Field::new(format!("f{}", self.rng.u16(..)), data_type, has_hidden_nulls || self.rng.bool()))
    }

    fn data_type(&mut self, depth: u32) -> DataType {
        use DataType::*;
        if depth == 0 || self.rng.u8(..5) < 2 {
            let width = self.rng.i32(0..5);
            let (time, interval) = (Timestamp(TimeUnit::Microsecond, Some("UTC".into())), IntervalUnit::MonthDayNano);
            let fixed = [Null, Boolean, Int8, UInt16, Int64, Float16, Float64, Date32, time, Interval(interval)];
            let decimals = [Decimal32(5, 1), Decimal128(15, 2), Decimal256(50, -3), FixedSizeBinary(width)];
            let variable = [Utf8, LargeUtf8, Utf8View, Utf8View, Binary, LargeBinary, BinaryView];
            return self.rng.choice([&fixed[..], &decimals, &variable].concat()).unwrap();
        }
        let child = self.field(depth - 1);
        match self.rng.u8(..12) {
            0 => List(child),
            1 => LargeList(child),
            2 => ListView(child),
            3 => LargeListView(child),
            4 => FixedSizeList(child, self.rng.i32(0..3)),
            5 => Struct((0..self.rng.u8(..4)).map(|_| self.field(depth - 1)).collect()),
            6 => {
                let pair = Struct(vec![Arc::new(Field::new("key", Utf8, false)), child].into());
                Map(Arc::new(Field::new("entries", pair, false)), false)
            }
            7 => {
                let mode = if self.rng.bool() { UnionMode::Dense } else { UnionMode::Sparse };
                Union(UnionFields::try_new([2, 5], [child, self.field(depth - 1)]).unwrap(), mode)
            }
            8 => RunEndEncoded(Arc::new(Field::new("ends", Int32, false)), child),
            _ if matches!(child.data_type(), Dictionary(..)) => child.data_type().clone(),
            _ => Dictionary(self.rng.choice([Int8, UInt16, UInt64]).unwrap().into(), child.data_type().clone().into()),
        }
    }

    fn column(&mut self, field: &Field, len: usize) -> ArrayRef {
        let [before, after] = [(); 2].map(|()| self.rng.usize(..12).saturating_sub(3));
        self.array(field.data_type(), field.is_nullable(), before + len + after).slice(before, len)
    }

    fn array(&mut self, data_type: &DataType, is_nullable: bool, len: usize) -> ArrayRef {
        use DataType::*;
        let nulls: Option<NullBuffer> =
            (is_nullable && self.rng.bool()).then(|| (0..len).map(|_| self.rng.u8(..4) > 0).collect());
        let data = ArrayData::builder(data_type.clone()).len(len).nulls(nulls.clone());
        match data_type {
            Null => Arc::new(NullArray::new(len)),
            Boolean => Arc::new(BooleanArray::new((0..len).map(|_| self.rng.bool()).collect(), nulls)),
            Utf8 => Arc::new(StringArray::from(self.texts(len, &nulls))),
            LargeUtf8 => Arc::new(LargeStringArray::from(self.texts(len, &nulls))),
            Utf8View => Arc::new(StringViewArray::from(self.texts(len, &nulls))),
            Binary => Arc::new(BinaryArray::from_iter(self.texts(len, &nulls))),
            LargeBinary => Arc::new(LargeBinaryArray::from_iter(self.texts(len, &nulls))),
            BinaryView => Arc::new(BinaryViewArray::from_iter(self.texts(len, &nulls))),
            List(item) => self.list::<i32>(item, len, nulls),
            LargeList(item) => self.list::<i64>(item, len, nulls),
            ListView(item) => self.list_view::<i32>(item, len, nulls),
            LargeListView(item) => self.list_view::<i64>(item, len, nulls),
            FixedSizeList(item, size) => {
                let items = self.column(item, len * *size as usize);
                Arc::new(FixedSizeListArray::try_new_with_length(item.clone(), *size, items, nulls, len).unwrap())
            }
            Struct(fields) => {
                let columns = fields.iter().map(|field| self.column(field, len)).collect();
                Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls, len).unwrap())
            }
            Map(field, _) => {
                let offsets = OffsetBuffer::from_lengths((0..len).map(|_| self.rng.usize(..3)));
                let entries = self.column(field, offsets[len] as usize).to_data().into();
                Arc::new(MapArray::new(field.clone(), offsets, entries, nulls, false))
            }
            Union(fields, mode) => {
                let ids = (0..len).map(|_| if self.rng.bool() { 2 } else { 5 }).collect();
                let offsets = (*mode == UnionMode::Dense).then(|| (0..len as i32).collect());
                let children = fields.iter().map(|(_, field)| self.column(field, len)).collect();
                Arc::new(UnionArray::try_new(fields.clone(), ids, offsets, children).unwrap())
            }
            RunEndEncoded(_, values) => {
                let ends: Int32Array = (1..=len as i32).filter(|&end| end == len as i32 || self.rng.bool()).collect();
                let children = vec![ends.to_data(), self.column(values, ends.len()).to_data()];
                make_array(data.nulls(None).child_data(children).build().unwrap())
            }
            Dictionary(key, values) => match **key {
                Int8 => self.dictionary::<Int8Type>(values, len, nulls),
                UInt16 => self.dictionary::<UInt16Type>(values, len, nulls),
                UInt64 => self.dictionary::<UInt64Type>(values, len, nulls),
                _ => self.dictionary::<Int32Type>(values, len, nulls),
            },
            _ => {
                let width = if let FixedSizeBinary(width) = data_type { Some(*width as usize) } else { None };
                let mut bytes = vec![0; len * width.or(data_type.primitive_width()).unwrap()];
                self.rng.fill(&mut bytes);
                make_array(data.add_buffer(Buffer::from_slice_ref(bytes)).build().unwrap())
            }
        }
    }

    fn texts(&mut self, len: usize, nulls: &Option<NullBuffer>) -> Vec<Option<String>> {
        let letters = if self.rng.bool() { ["a", "b", "c"] } else { ["a", "é", "語"] };
        let mut text = || letters[self.rng.usize(..3)].repeat(self.rng.usize(..20));
        (0..len).map(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(&mut text)).collect()
    }

    fn list<O: OffsetSizeTrait>(&mut self, item: &FieldRef, len: usize, nulls: Option<NullBuffer>) -> ArrayRef {
        let offsets = OffsetBuffer::<O>::from_lengths((0..len).map(|_| self.rng.usize(..3)));
        let items = self.column(item, offsets[len].as_usize());
        Arc::new(GenericListArray::new(item.clone(), offsets, items, nulls))
    }

    fn list_view<O: OffsetSizeTrait>(&mut self, item: &FieldRef, len: usize, nulls: Option<NullBuffer>) -> ArrayRef {
        let offsets = (0..len).map(|_| O::usize_as(self.rng.usize(..len))).collect();
        let sizes = (0..len).map(|_| O::usize_as(self.rng.usize(..3))).collect();
        Arc::new(GenericListViewArray::new(item.clone(), offsets, sizes, self.column(item, len + 2), nulls))
    }

    fn dictionary<K: types::ArrowDictionaryKeyType>(
        &mut self,
        data_type: &DataType,
        len: usize,
        nulls: Option<NullBuffer>,
    ) -> ArrayRef {
        if !self.dictionaries.contains_key(data_type) || self.rng.bool() {
            let count = self.rng.usize(1..=len.max(1) * 2);
            let values = self.column(&Field::new("", data_type.clone(), true), count);
            self.dictionaries.insert(data_type.clone(), values);
        }
        let values = self.dictionaries[data_type].clone();
        let keys = (0..len).map(|_| K::Native::usize_as(self.rng.usize(..values.len().min(128)))).collect();
        Arc::new(DictionaryArray::<K>::new(PrimitiveArray::new(keys, nulls), values))
    }
}
