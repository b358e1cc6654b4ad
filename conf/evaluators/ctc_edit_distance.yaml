# Edit distance of greedy CTC decoding, by kind of edit
ctc_edit_distance:
  _target_: runner.evaluators.CTCEditDistance
  blank: 0
  prefix: ""
