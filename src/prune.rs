//! Lists whose entries can go stale without a word.

/// Adds `entry` to `list`. Stale entries are dropped only when the list would grow, which keeps the cost constant.
pub(crate) fn push_pruning<T>(list: &mut Vec<T>, entry: T, is_live: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_live);
        list.reserve(list.len());
    }
    list.push(entry);
}
