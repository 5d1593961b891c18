import { DynamoDBClient } from '@aws-sdk/client-dynamodb';
import { freePort, LOOPBACK, startServer, type Server } from './process.js';

/** An emulator of DynamoDB. It has no Time to Live and no rights. */
export async function startDynalite(): Promise<Server> {
  const port = await freePort();
  const flags = ['--host', LOOPBACK, '--port', `${port}`, '--createTableMs', '30'];
  return startServer(process.execPath, port, ['node_modules/dynalite/cli.js', ...flags]);
}

/** It is told all that it would otherwise look for elsewhere, such as in a metadata service. */
export function dynamoDbClient(port: number): DynamoDBClient {
  return new DynamoDBClient({
    endpoint: `http://${LOOPBACK}:${port}`,
    region: 'us-east-1',
    credentials: { accessKeyId: 'dummy', secretAccessKey: 'dummy' },
    defaultsMode: 'standard',
  });
}
