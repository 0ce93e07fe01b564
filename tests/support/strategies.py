"""Hypothesis strategies for item metadata and metadata filters."""

from hypothesis import strategies as st

field_name_strategy = st.sampled_from(["a", "b"])
number_strategy = st.sampled_from([0, 1, 1.0, 2.5, -3, 2**60, 2**60 + 1, float(2**60)])
scalar_strategy = number_strategy | st.sampled_from([None, True, False, "1", "red", "é\x00"])
metadata_strategy = st.dictionaries(field_name_strategy, scalar_strategy | st.lists(scalar_strategy, max_size=3))
condition_strategy = (
    scalar_strategy
    | st.fixed_dictionaries({"$in": st.lists(scalar_strategy, max_size=3)})
    | st.dictionaries(st.sampled_from(["$gt", "$gte", "$lt", "$lte"]), number_strategy, min_size=1, max_size=2)
)
filter_strategy = st.recursive(
    st.dictionaries(field_name_strategy, condition_strategy, min_size=1),
    lambda child_strategy: (
        st.fixed_dictionaries({"$not": child_strategy})
        | st.dictionaries(
            st.sampled_from(["$and", "$or"]), st.lists(child_strategy, min_size=1, max_size=2), min_size=1
        )
    ),
    max_leaves=4,
)
