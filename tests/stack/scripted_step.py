"""A stub for every step handler, so that a test can run the workflows with any size and any outcome.

The account id is the script: "full_part=stop" makes that step return "stop", and "tasks=2" sets the plan's task count.
The daily workflow has re-checks only in the year 2030.
"""

import json

FUNCTION_NAME = __name__.rpartition(".")[2]


def handler(event, context):
    print(json.dumps(event))
    if FUNCTION_NAME == "reconciler":
        return {}
    if FUNCTION_NAME == "daily_list" and event.get("recheck"):
        account_count = 2 if event["time"].startswith("2030") else 0
        return {"accounts": "work/rechecks.json", "accountCount": account_count, "time": event["time"]}
    if FUNCTION_NAME == "daily_list":
        return {"accounts": "work/accounts.json", "time": event["time"]}
    script = dict(entry.split("=") for entry in event["account"].split() if "=" in entry)
    action = script.get(FUNCTION_NAME, "done")
    if action == "crash":
        raise RuntimeError("crashed")
    if FUNCTION_NAME == "daily_begin":
        return {"account": event["account"]} | ({} if action == "skip" else {"id": script["id"]})
    if action == "wait" and event.get("attempt", 0) < 2:
        return event | {"outcome": "wait", "seconds": 1, "attempt": event.get("attempt", 0) + 1}
    result = event | {"outcome": "stop" if action == "stop" else "done"}
    if FUNCTION_NAME.endswith("_plan"):
        task_count = int(script.get("tasks", 2))
        result |= {"pieces": f"work/{task_count}.json", "taskCount": task_count}
    if FUNCTION_NAME == "full_plan" and action == "lost" and event["jobAttempt"] == 1:
        result |= {"taskCount": 0, "account": "full_plan=lost full_finish=restart"}
    if FUNCTION_NAME == "warehouse_plan" and "tables" in script:
        result["tableCount"] = 1
    if FUNCTION_NAME == "warehouse_tables" and "piece" not in event:
        result |= {"pieces": "work/2.json", "taskCount": 2}
        # "tables=N" needs N attempts. The step that plans one counts it down.
        attempt_count = int(script["tables"])
        if "tableAttempt" in event:
            result["account"] = event["account"].replace(f"tables={attempt_count}", f"tables={attempt_count - 1}")
        elif attempt_count:
            result |= {"tableAttempt": attempt_count, "seconds": 0}
    if action == "restart":
        result |= {"jobAttempt": 2, "seconds": 1, "account": "full_plan=lost"}
    if FUNCTION_NAME in ("warehouse_finish", "work_failed") and script.get("next", event["id"]) != event["id"]:
        result["next"] = script["next"]
    return result
