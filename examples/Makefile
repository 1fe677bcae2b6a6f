# A quant maker's whole job: plan, calibrate, compare three recipes, gate on divergence, export and benchmark.
#
#     make -f examples/Makefile TEXT=wiki.test.raw
#
# Only what is missing, or whose settings have changed, is made again. A calibration that was stopped goes on.

# A Hugging Face name or a checkpoint folder. Paths here cannot hold spaces, as make would split them.
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
# The text to measure on. Never calibrate on it.
TEXT =
# A file of text, self for the model's own, or none.
CALIBRATION = self
# Names from `mxtile recipes`, or your own NAME.toml without its suffix.
RECIPES = mxfp6 nvfp4 mixed
# The recipe to export, if its mean KL divergence is at most MAX_KLD.
SHIP = mxfp6
MAX_KLD = 0.05
OUT = quants

# For every recipe, such as --layout cpu. One recipe's own go in FLAGS_NAME, as in FLAGS_mixed='--size 100MB'.
QUANTIZE_FLAGS =
EVAL_FLAGS = --chunks 16
BENCH_FLAGS =
MXTILE = mxtile

FILES = $(RECIPES:%=$(OUT)/%.gguf)
PLANS = $(RECIPES:%=$(OUT)/%.plan.txt)
EXPORTED = $(OUT)/$(SHIP)-llama.cpp.gguf
UNCHECKED = $(OUT)/unchecked.gguf

recipe_flags = --recipe $(or $(wildcard $1.toml),$1) --calibration $(CALIBRATION) $(QUANTIZE_FLAGS) $(FLAGS_$1)
QUANTIZE = $(MXTILE) quantize $(MODEL) $(strip $(call recipe_flags,$*)) -o $(OUT)/$*.gguf
EVAL = $(MXTILE) eval --text $(or $(TEXT),$(error Name the text to measure on, as in TEXT=wiki.test.raw))
COMPARE = $(EVAL) --reference $(OUT)/reference.kld
# A report gets its name only if its command succeeds, so that no run, however it ends, leaves a gate looking passed.
SAVED = >$@.new && mv $@.new $@

.PHONY: all plan calibrate compare gate export bench FORCE
.NOTPARALLEL:
.SECONDEXPANSION:

all: plan compare export bench

# Sizes and formats, before any weights are downloaded.
plan: $(PLANS)
	@grep -h '^Would write' $^

calibrate: $(FILES)

compare: $(OUT)/quality.md
	@cat $<

gate: $(OUT)/$(SHIP).gate.txt

export: $(EXPORTED)

bench: $(OUT)/speed.md
	@cat $<

$(PLANS): $(OUT)/%.plan.txt: $(OUT)/settings/recipe-% $$(wildcard $$*.toml)
	$(QUANTIZE) --dry-run $(SAVED)

# The report lists each tensor's error, the worst first.
$(FILES): $(OUT)/%.gguf: $(OUT)/settings/recipe-% $$(wildcard $$*.toml $(CALIBRATION))
	$(QUANTIZE) --force >$(OUT)/$*.report.txt

# The source model runs once, and every comparison reads its logits.
$(OUT)/reference.kld: $(TEXT) $(OUT)/settings/reference
	$(EVAL) --reference $(MODEL) $(EVAL_FLAGS) --save-reference $@ --force

$(OUT)/quality.md: $(OUT)/reference.kld $(FILES) $(OUT)/settings/compare
	$(COMPARE) $(FILES) --format md $(SAVED)

$(OUT)/$(SHIP).gate.txt: $(OUT)/reference.kld $(OUT)/$(SHIP).gguf $(OUT)/settings/gate
	@rm -f $@ $(EXPORTED)
	$(COMPARE) $(OUT)/$(SHIP).gguf --max-kld $(MAX_KLD) $(SAVED)

# llama.cpp cannot hold every tensor exactly, so the export has to pass the gate itself.
$(EXPORTED): $(OUT)/$(SHIP).gate.txt
	$(MXTILE) repack $(OUT)/$(SHIP).gguf -o $(UNCHECKED) --layout ggml --force
	$(COMPARE) $(UNCHECKED) --max-kld $(MAX_KLD)
	mv $(UNCHECKED) $@

$(OUT)/speed.md: $(FILES) $(OUT)/settings/bench
	$(MXTILE) bench $(FILES) $(BENCH_FLAGS) --format md $(SAVED)

# Each of these files is written again only when its variables have changed.
RECIPE_SETTINGS = $(RECIPES:%=$(OUT)/settings/recipe-%)
$(RECIPE_SETTINGS): export SETTINGS = $(MODEL) $(call recipe_flags,$(patsubst recipe-%,%,$(@F)))
$(OUT)/settings/reference: export SETTINGS = $(MODEL) $(TEXT) $(EVAL_FLAGS)
$(OUT)/settings/compare: export SETTINGS = $(RECIPES)
$(OUT)/settings/gate: export SETTINGS = $(MAX_KLD)
$(OUT)/settings/bench: export SETTINGS = $(RECIPES) $(BENCH_FLAGS)
$(RECIPE_SETTINGS) $(addprefix $(OUT)/settings/,reference compare gate bench): FORCE
	@mkdir -p $(@D)
	@printf '%s\n' "$$SETTINGS" | cmp -s - $@ || printf '%s\n' "$$SETTINGS" >$@
