# @package _global_
# Geometry3K (Lu et al., 2021). Your own data.train_files switch off its test split, its lengths and, unless you
# type data=geo3k, its instruction.
data:
  train_files: hiyouga/geometry3k@train
  val_files: ${with_train_files:hiyouga/geometry3k@train,hiyouga/geometry3k@test}
  max_prompt_length: ${with_train_files:hiyouga/geometry3k@train,1024}
  max_response_length: ${with_train_files:hiyouga/geometry3k@train,2048}
  filter_overlong_prompts: ${with_train_files:hiyouga/geometry3k@train,true}
  prompt_template: >-
    ${with_train_files_or_typed:hiyouga/geometry3k@train,'{prompt} Reason step by step inside <think> </think> tags,
    then give the final answer in \boxed{}.'}
